"""The names that vLLM and SGLang give to their parsers of tool calls and of reasoning.

`managers/replies/known.py` has a format for some. Any other name means the format that the chat template shows.
"""

from continuo.configs.errors import BadInputError, unknown_name

_TOOL_PARSERS = """
    auto apertus apertus2509 beam cohere_command3 cohere_command4 deepseek_v3 deepseek_v31 deepseek_v32 deepseek_v4
    deepseek_v41 deepseekv3 deepseekv31 deepseekv32 deepseekv4 deepseekv41 dots ergo ernie45 ernie55 flint
    functiongemma gemma4 gigachat3 gigachat35 gigachat4 glm glm45 glm47 gpt-oss granite granite-20b-fc granite4
    granite_toolcall_parser hermes hf hunyuan hunyuan_a13b hy_v3 hy_v4 inkling inkling2 internlm interns1 iquest_q1
    jamba k2_horizon kimi_k2 kimi_k3 lfm2 ling3 llama3 llama3_json llama4_json llama4_pythonic longcat mimo minicpm5
    minimax minimax-m2 minimax-m3 minimax_m2 minimax_m3 mistral muse muse_glimmer musespark nanbeige olmo3 openai
    phi4_mini_json plamo3 poolside_v1 pythonic qwen qwen25 qwen3_coder qwen3_json qwen3_xml qwen4 response_template
    ripple seed_oss spark25 step3 step3p5 step5 trinity xing4_0 xlam zaya zaya_xml zyphra_xml
"""
_REASONING_PARSERS = """
    auto none apertus2509 beam cohere_command3 cohere_command4 deepseek-r1 deepseek-v3 deepseek-v4 deepseek-v41
    deepseek_r1 deepseek_v3 deepseek_v4 deepseek_v41 dots ergo ernie45 ernie55 flint gemma4 gigachat35 gigachat4 glm45
    glm47 gpt-oss granite granite_thinking_parser hf holo2 hunyuan hunyuan_a13b hy_v3 hy_v4 inkling interns1 iquest_q1
    k2_horizon kimi kimi_k2 kimi_k3 ling3 mimo minicpmv minimax minimax-append-think minimax-m3 minimax_m2
    minimax_m2_append_think minimax_m3 mistral muse muse_glimmer musespark nanbeige nemotron_3 nemotron_v3 olmo3
    openai_gptoss plamo3 poolside_v1 qwen3 qwen3-thinking qwen4 response_template ripple seed_oss step3 step3p5 step5
    xing4_0 zaya
"""
TOOL_PARSERS = _TOOL_PARSERS.split()
REASONING_PARSERS = _REASONING_PARSERS.split()


def check_parser_names(tool_parser: str, reasoning_parser: str) -> None:
    if tool_parser not in TOOL_PARSERS:
        raise BadInputError(unknown_name("--tool-call-parser", tool_parser, TOOL_PARSERS))
    if reasoning_parser not in REASONING_PARSERS:
        raise BadInputError(unknown_name("--reasoning-parser", reasoning_parser, REASONING_PARSERS))
