"""Models of one or two narrow layers with random weights, each with inputs for it."""

import torch
import transformers
from torch import nn

TEXT = {"vocab_size": 67, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
LAYER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 1,
    "num_attention_heads": 4,
}
DECODER = TEXT | LAYER | {"num_key_value_heads": 2}
GPT = TEXT | {"n_embd": 32, "n_layer": 1, "n_head": 4}
EXPERTS = DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2}
TRANSLATOR = TEXT | {
    "d_model": 32,
    "encoder_layers": 1,
    "decoder_layers": 1,
    "encoder_attention_heads": 4,
    "decoder_attention_heads": 4,
    "encoder_ffn_dim": 48,
    "decoder_ffn_dim": 48,
    "decoder_start_token_id": 1,
}


def text():
    """Two sentences, the second of them padded."""
    mask = (torch.arange(9) < torch.tensor([[9], [6]])).long()
    ids = torch.randint(3, 67, (2, 9)) * mask
    return {"input_ids": ids, "attention_mask": mask, "labels": ids.masked_fill(mask == 0, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.tensor([0, 1, 1, 0])}


def speech():
    return {"input_features": torch.randn(2, 8, 24), "labels": torch.randint(3, 67, (2, 5))}


# The class in transformers, its configuration, and its inputs.
TRANSFORMERS = {
    "llama": ("LlamaForCausalLM", DECODER, text),
    "gpt2": ("GPT2LMHeadModel", GPT, text),
    "distilbert": (
        "DistilBertForMaskedLM",
        TEXT | {"dim": 32, "hidden_dim": 48, "n_layers": 1, "n_heads": 4},
        text,
    ),
    "vit": ("ViTForImageClassification", LAYER | {"image_size": 32, "patch_size": 8}, images),
    "qwen3": ("Qwen3ForCausalLM", DECODER | {"head_dim": 16}, text),
    "gemma2": ("Gemma2ForCausalLM", DECODER | {"head_dim": 16, "sliding_window": 4}, text),
    "mistral": ("MistralForCausalLM", DECODER | {"sliding_window": 4}, text),
    "phi": ("PhiForCausalLM", DECODER, text),
    "gpt_neox": ("GPTNeoXForCausalLM", TEXT | LAYER, text),
    "gptj": ("GPTJForCausalLM", GPT | {"rotary_dim": 4}, text),
    "bloom": ("BloomForCausalLM", GPT, text),
    "mixtral": ("MixtralForCausalLM", EXPERTS, text),
    "bert": ("BertForMaskedLM", TEXT | LAYER, text),
    "deberta": (
        "DebertaV2ForMaskedLM",
        TEXT | LAYER | {"relative_attention": True, "pos_att_type": ["p2c", "c2p"]},
        text,
    ),
    "t5": (
        "T5ForConditionalGeneration",
        TEXT | {"d_model": 32, "d_kv": 8, "d_ff": 48, "num_layers": 1, "decoder_start_token_id": 0},
        text,
    ),
    "whisper": (
        "WhisperForConditionalGeneration",
        TRANSLATOR | {"num_mel_bins": 8, "max_source_positions": 12},
        speech,
    ),
    "mamba": (
        "MambaForCausalLM",
        TEXT | {"hidden_size": 16, "state_size": 4, "num_hidden_layers": 1},
        text,
    ),
    "swin": (
        "SwinForImageClassification",
        {"image_size": 32, "embed_dim": 8, "depths": [2, 1], "num_heads": [2, 2], "window_size": 4},
        images,
    ),
    "resnet": (
        "ResNetForImageClassification",
        {"embedding_size": 8, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
    ),
    "convnext": (
        "ConvNextForImageClassification",
        {"num_stages": 2, "hidden_sizes": [8, 16], "depths": [1, 1]},
        images,
    ),
}


class Recurrent(nn.Module):
    """An LSTM, a cell at a time: Dynamo does not trace nn.LSTM."""

    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(8, 16)

    def forward(self, steps):
        state = None
        for step in steps:
            state = self.cell(step, state)
        return {"loss": state[0].square().mean(), "logits": state[1]}


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.transformer = nn.Transformer(16, 2, 1, 1, 24, batch_first=True)

    def forward(self, steps):
        mask = nn.Transformer.generate_square_subsequent_mask(3, dtype=steps.dtype)
        logits = self.transformer(steps, steps[:, :3], tgt_mask=mask, tgt_is_causal=True)
        return {"loss": (logits - steps[:, 1:4]).square().mean(), "logits": logits}


PLAIN = {"lstm": Recurrent, "transformer": Translator}
NAMES = [*TRANSFORMERS, *PLAIN]


def build(name, attention=None, **changes):
    """The model, without dropout, and its keyword arguments."""
    if name in PLAIN:
        model, inputs = PLAIN[name](), {"steps": torch.randn(4, 5, 8 if name == "lstm" else 16)}
    else:
        class_name, settings, make_inputs = TRANSFORMERS[name]
        kind = getattr(transformers, class_name)
        model = kind(kind.config_class(**settings | changes, attn_implementation=attention))
        inputs = make_inputs()
    with torch.no_grad():  # norms start as ones and biases as zeros, which would hide their misuse
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    model.eval()
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.train()
    return model, inputs
