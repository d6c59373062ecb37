// Programmatic dependent launch (PDL): a kernel starts while the one before is still running. It needs sm_90.
//
// Every kernel waits for the one before to finish, and only then lets the next one start. So before it waits, a kernel
// may read what any but the last kernel wrote. The norm lets the next one start at once, so a kernel that can follow a
// norm may read only weights before it waits.

INLINE void pdl_wait() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait;" ::: "memory");
}

INLINE void pdl_launch_dependents() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.launch_dependents;");
}

INLINE void pdl_wait_and_launch_dependents() {
  if constexpr (ARCH >= 90) asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;" ::: "memory");
}
