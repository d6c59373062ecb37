"""The fields in which each writer records how it worked. None changes what the tensors mean."""

# transformers' configs, and optimum's, which has some of them. Its `AwqConfig` has all of `GPTQConfig`'s.
TRANSFORMERS = {
    *("tokenizer", "dataset", "batch_size", "pad_token_id", "model_seqlen", "cache_block_outputs"),
    *("block_name_to_quantize", "module_name_preceding_first_block", "modules_in_block_to_quantize"),
    *("backend", "use_cuda_fp16", "use_exllama", "disable_exllama", "exllama_config", "max_input_length"),
    *("do_fuse", "fuse_max_seq_len", "modules_to_fuse"),
}
# AutoGPTQ, and GPTQModel, which keeps the rest of its settings under `meta`.
GPTQ_TOOLS = {
    *("damp_percent", "damp_auto_increment", "true_sequential", "static_groups", "act_group_aware", "mse"),
    *("model_name_or_path", "model_file_base_name", "lm_head", "method", "meta", "pack_impl", "hyb_act"),
    *("gptaq", "foem", "v2", "v2_alpha", "fallback", "failsafe", "hessian"),
}
# AutoRound leaves these in every format that it exports.
AUTO_ROUND = {
    *("autoround_version", "provider", "model_free", "dataset", "nsamples", "n_samples", "seqlen", "iters"),
    *("batch_size", "train_bs", "gradient_accumulate_steps", "lr", "minmax_lr", "amp", "low_gpu_mem_usage"),
    *("enable_minmax_tuning", "enable_norm_bias_tuning", "enable_quanted_input", "use_quant_input"),
    *("block_name_to_quantize", "to_quant_block_names", "quant_block_list", "regex_config", "scale_dtype"),
    *("supported_types", "in_blocks", "fixed_by_user"),
    # The cache's type is the engine's to choose.
    *("static_kv_dtype", "static_kv_granularity", "static_attention_dtype", "static_attention_granularity"),
}
