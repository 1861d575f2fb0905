"""Lists the targets for which each engine can give a draft its auxiliary hidden states.

An engine picks its model class by the first of a config's `architectures`, so those names are the keys here. The tables
follow the source of vLLM 0.36 and SGLang 1.0.1, and TensorRT-LLM's source and support matrix.
"""

VLLM, SGLANG, TENSORRT_LLM = "vLLM", "SGLang", "TensorRT-LLM"


def _architectures(text_only: str, multimodal: str = "") -> frozenset[str]:
    causal = (f"{family}ForCausalLM" for family in text_only.split())
    return frozenset([*causal, *(f"{family}ForConditionalGeneration" for family in multimodal.split())])


_IN_VLLM_AND_SGLANG = _architectures(
    """Apertus DeepseekV2 DeepseekV3 DeepseekV32 Gemma4 GlmMoeDsa GptOss InternLM3 Llama MiniMaxM2
    MiniMaxM3Sparse Ministral3 Mistral MistralLarge3 Phi3 Qwen2 Qwen3 Qwen3Moe Qwen3Next Qwen3_5 Qwen3_5Moe""",
    """Gemma4 Gemma4Unified Glm5Next KimiK25 Llama4 MiniMaxM3Sparse Qwen2_5_VL Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe""",
)
# SGLang loads a text-only Llama 4 without reordering its queries and keys for RoPE, and so runs another model.
_IN_VLLM = _architectures(
    """Afmoe Cohere2Moe Deepseek DeepseekV4 Ernie4_5 Glm5Next Granite GraniteSWA KimiLinear Laguna Llama4 MiMo MiMoV2
    MiMoV2Flash MiniCPM MiniCPM3 NemotronH NemotronHPuzzle Plamo3 SarvamMLA Step1""",
    "KimiK3 Llava Mistral3 Pixtral Qwen3OmniMoe",
)
_IN_VLLM_THROUGH_TRANSFORMERS = _architectures(
    """Arcee Cwm FlexOlmo Glm GPTBigCode GPTNeoX HunYuanDenseV1 HunYuanMoEV1 Jais2 Mellum Olmo Olmo2 Olmo3 Phi SeedOss
    SmolLM3 Starcoder2 VaultGemma"""
)
NEW_IN_VLLM = _architectures("Exaone Gemma GPTJ GraniteMoe GraniteMoeShared GraniteMoeSWA Olmoe Qwen2Moe StableLm")
"""The architectures for which vLLM 0.32 can't return auxiliary hidden states yet."""
# SGLang has a hook for Gemma 3 too, but it omits the residual, so its states differ from those used in training.
_IN_SGLANG = _architectures("BailingMoe BailingMoeV2 ExaoneMoe ExaoneMoE Glm4Moe Glm4MoeLite LongcatFlash Qwen2Moe")

_GIVES_STATES = {
    VLLM: _IN_VLLM_AND_SGLANG | _IN_VLLM | _IN_VLLM_THROUGH_TRANSFORMERS | NEW_IN_VLLM,
    SGLANG: _IN_VLLM_AND_SGLANG | _IN_SGLANG,
    TENSORRT_LLM: _architectures("GptOss Llama Qwen3 Qwen3Moe", "Llama4 MiniMaxM3Sparse"),
}
BLOCKS_IN_SGLANG = _architectures(
    """DeepseekV2 DeepseekV3 DeepseekV32 DeepseekV4 Gemma4 Glm4MoeLite GlmMoeDsa GptOss InternLM3 KimiLinear Laguna Lfm2
    Lfm2Moe Llama MiMoV2 Ministral3 Mistral MistralLarge3 NemotronH Phi3 Qwen3 Qwen3Moe Qwen3Next Qwen3_5
    Qwen3_5Moe""",
    "Gemma4 Gemma4Unified Glm5Next KimiK25 KimiK3 Pixtral Qwen3VL Qwen3VLMoe Qwen3_5 Qwen3_5Moe",
)
"""The architectures that SGLang's hook for DSpark and DFlash supports. They differ from those of its EAGLE-3 hook."""

SGLANG_GUESSES_THE_NUMBERING = _architectures(
    "DeepseekV2 DeepseekV3 DeepseekV32 Glm4MoeLite GlmMoeDsa MistralLarge3", "KimiK25"
)
"""The architectures for which SGLang reads the layer ids as layer outputs if the first is 1, and else as layer inputs.
"""


_LAST_LAYER_IN_SGLANG = _architectures("DeepseekV2 DeepseekV3 DeepseekV32 Gemma4 GlmMoeDsa GptOss", "Gemma4")
_NO_LAST_LAYER_IN_VLLM = _architectures("DeepseekV32 GlmMoeDsa")


def gives_last_layer(engine: str, architecture: str | None) -> bool:
    """Returns whether the engine can give a draft the last layer's output.

    A hook that captures the layers' inputs needs a special case for that.
    """
    if engine == VLLM:
        return architecture not in _NO_LAST_LAYER_IN_VLLM
    return engine == SGLANG and architecture in _LAST_LAYER_IN_SGLANG


def engines_for(architecture: str) -> list[str]:
    """Returns the engines that are known to serve a draft for a target of this architecture."""
    return [engine for engine, known in _GIVES_STATES.items() if architecture in known]
