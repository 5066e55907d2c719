from datetime import date

import pytest

from tercel.messages import Message
from tercel.models import GENERIC, find_profile, render_chat

NAMES = {
    "smollm2": ["hf:HuggingFaceTB/SmolLM2-1.7B-Instruct", "smollm2:135m", "Smollm2 1.7B 8k"],
    "smollm3": ["SmolLM3-Q4_K_M.gguf", "smollm3"],
    "llama3": ["llama3.2:1b", "Meta-Llama-3.1-8B-Instruct", r"C:\models\Llama_3.2_3B.gguf"],
    "lfm2": ["LiquidAI/LFM2-1.2B-GGUF", "lfm2moe", "LFM2.5-1.2B-Instruct"],
    "qwen2.5": ["qwen2.5:3b", "Qwen2.5-Coder-1.5B-Instruct", "Qwen2-7B-Instruct"],
    "qwen3": ["qwen3", "hf.co/Qwen/Qwen3-0.6B-GGUF:Q8_0"],
    "qwen3-instruct": ["Qwen3-4B-Instruct-2507"],
    "qwen3-coder": ["qwen3-coder:30b"],
    "qwen3.5": ["Qwen3.5-2B", "qwen35"],
    "gemma3": ["gemma3:1b", "google/gemma-3-4b-it", "gemma3n"],
    "functiongemma": ["functiongemma-270m-it"],
    "gemma4": ["gemma-4-31B-it", "gemma4:12b", "gemma-4-26B-A4B-it"],
    "gemma4-edge": ["gemma4:e2b", "gemma4", "gemma4:e4b-it-bf16", "gemma-4-E4B-it"],
    "phi4-mini": ["phi4-mini", "microsoft/Phi-4-mini-instruct"],
    "granite": ["granite3.3:2b", "granite-4.0-h-micro", "granite4:3b"],
    "mistral3": ["Ministral-3-3B-Instruct-2512", "mistral-small3.2"],
    "mistral": ["mistral:7b", "Ministral-8B-Instruct-2410"],
    "hermes": ["hermes3:3b", "Hermes-2-Pro-Mistral-7B"],
    "xlam": ["Salesforce/xLAM-2-1b-fc-r"],
    "hammer": ["Hammer2.1-1.5b"],
    "deepseek-r1": ["deepseek-r1:1.5b"],
}
CHAT = [
    Message("system", "RULES"),
    Message("user", "FIRST"),
    Message("assistant", "REPLY"),
    Message("user", "SECOND"),
]
PROFILES = {family: find_profile(names[0]) for family, names in NAMES.items()}


@pytest.mark.parametrize(("family", "name"), [(f, n) for f, ns in NAMES.items() for n in ns])
def test_a_family_is_recognised_by_any_of_its_names(family, name):
    assert find_profile(name).name == family


@pytest.mark.parametrize(
    "hints",
    [
        (),
        ("",),
        ("my-model", "llama"),
        ("my-model", "qwen2"),
        ("open_llama_3b",),
        ("llama-30b",),
        ("codellama-34b",),
        ("Qwen-32B",),
        ("granite-34b-code",),
        ("phi-4", "phi3"),
        ("/home/hermes/llama3/model.gguf",),
    ],
)
def test_a_model_that_only_resembles_a_family_is_generic(hints):
    assert find_profile(*hints) is GENERIC


@pytest.mark.parametrize(
    ("name", "base"),
    [
        ("Hermes-3-Llama-3.2-3B", "Llama-3.2"),
        ("Hermes-4-70B", "Llama-3.1"),
        ("Llama-xLAM-2-8b-fc-r", "Llama-3.1"),
        ("Hammer2.1-3b", "Qwen2.5-Coder"),
        ("DeepSeek-R1-Distill-Llama-8B", "Llama-3.1"),
        ("DeepSeek-R1-0528-Qwen3-8B", "qwen3"),
        ("Dolphin3.0-Llama3.2-1B", "Llama-3.2"),
    ],
)
def test_a_fine_tune_never_gets_its_bases_template(name, base):
    assert find_profile(base, name) == find_profile(name, base) == find_profile(name)
    assert find_profile(name).template != find_profile(base).template


def test_only_families_trained_on_python_calls_get_the_python_form():
    python = {family for family, profile in PROFILES.items() if profile.form == "python"}

    assert python == {"smollm2", "smollm3", "llama3", "lfm2"}


def test_every_profile_switches_thinking_off_and_can_be_a_key():
    for profile in {GENERIC, *PROFILES.values()}:
        assert profile.template_options["enable_thinking"] is False


@pytest.mark.parametrize("family", [f for f, profile in PROFILES.items() if profile.template])
def test_a_template_shows_every_turn_and_ends_replies_with_a_stop(family):
    profile = PROFILES[family]

    prompt = render_chat(profile.template, CHAT, bos_token="<BOS>")

    positions = [prompt.index(message.content) for message in CHAT]
    assert positions == sorted(positions)
    assert f"REPLY{profile.stop[0]}" in prompt
    assert "<BOS>" not in prompt


@pytest.mark.parametrize(
    ("family", "ending"),
    [
        ("smollm2", "SECOND<|im_end|>\n<|im_start|>assistant\n"),
        ("smollm3", "<|im_start|>assistant\n<think>\n\n</think>\n"),
        ("qwen3", "<|im_start|>assistant\n<think>\n\n</think>\n\n"),
        ("qwen3-instruct", "<|im_start|>assistant\n"),
        ("gemma4", "<|turn>model\n<|channel>thought\n<channel|>"),
        ("llama3", "<|start_header_id|>assistant<|end_header_id|>\n\n"),
        ("mistral3", "[INST]SECOND[/INST]"),
    ],
)
def test_a_prompt_ends_where_the_answer_begins(family, ending):
    assert render_chat(PROFILES[family].template, CHAT).endswith(ending)


SMOLLM3_HEADER = (
    "<|im_start|>system\n## Metadata\n\nKnowledge Cutoff Date: June 2025\n{}"
    "Reasoning Mode: /no_think\n\n## Custom Instructions\n\n"
)


def test_smollm3_is_told_not_to_think_and_each_of_its_turns_has_an_empty_thought():
    prompt = render_chat(PROFILES["smollm3"].template, CHAT, options={"dated": False})

    assert prompt == SMOLLM3_HEADER.format("") + (
        "RULES\n\n"
        "<|im_start|>user\nFIRST<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\nREPLY<|im_end|>\n"
        "<|im_start|>user\nSECOND<|im_end|>\n"
        "<|im_start|>assistant\n<think>\n\n</think>\n"
    )


def test_smollm3_is_told_the_date_unless_the_prompt_must_outlast_the_day():
    days = [date.today()]
    prompt = render_chat(PROFILES["smollm3"].template, CHAT[1:])
    days.append(date.today())

    headers = (SMOLLM3_HEADER.format(f"Today Date: {day:%d %B %Y}\n") for day in days)
    assert prompt.startswith(tuple(f"{header}You are a helpful" for header in headers))


def test_no_text_switches_smollm3s_thinking_on():
    prompt = render_chat(PROFILES["smollm3"].template, [Message("system", "See /think"), CHAT[1]])

    assert "Reasoning Mode: /no_think\n\n## Custom Instructions\n\nSee /think\n" in prompt
