// The experts' activation, as `reference.activate` has it. macros.py defines its parameters; a limit or cap of 0 is none.

enum Function { SILU, GELU, GELU_TANH, RELU2, SITU };  // in the order of `FUNCTIONS` in moe/epilogue.py

// Of `gain * x`.
INLINE float sigmoid(float x, float gain) {
  float decay, share;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(decay) : "f"(x * (gain * -1.4426950408889634f)));
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(share) : "f"(1.0f + decay));
  return share;
}

// cap * tanh(x / cap)
INLINE float capped(float x, float cap) { return fmaf(sigmoid(x, 2 / cap), 2 * cap, -cap); }

// Unlike `fminf` and `fmaxf`, these keep a NaN.
INLINE float at_most(float x, float limit) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

INLINE float at_least(float x, float limit) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(x) : "f"(limit));
  return x;
}

INLINE float activate(float x) {
  if constexpr (LIMIT > 0 && !CLAMPS_RESULT) x = at_most(x, LIMIT);
  if constexpr (FUNCTION == SILU) x *= sigmoid(x, ALPHA);
  if constexpr (FUNCTION == GELU) x *= fmaf(erff(x * 0.7071067811865476f), 0.5f, 0.5f);
  if constexpr (FUNCTION == GELU_TANH) x *= sigmoid(fmaf(0.044715f * x * x, x, x), 1.5957691216057308f);
  if constexpr (FUNCTION == RELU2) x *= at_least(x, 0);
  if constexpr (FUNCTION == SITU) x = capped(x, GATE_CAP) * sigmoid(x, 1);
  return LIMIT > 0 && CLAMPS_RESULT ? at_most(x, LIMIT) : x;
}

INLINE float activate(float gate, float up) {
  if constexpr (LIMIT > 0) up = at_least(at_most(up, LIMIT), -LIMIT);
  if constexpr (UP_CAP > 0) up = capped(up, UP_CAP);
  return activate(gate) * (BETA == 0 ? up : up + BETA);
}
