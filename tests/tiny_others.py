"""Tiny random-weight checkpoints of architectures that belong to no family, built by transformers' own classes."""

import string

import torch
import transformers as tf
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

NAMES = ("gemma3", "qwen2_5_vl", "llava", "internvl", "paligemma")

_TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2}
_TEXT |= {"num_key_value_heads": 1, "vocab_size": 512, "eos_token_id": 1, "bos_token_id": 2, "pad_token_id": 0}
_TEXT |= {"initializer_range": 0.3}
_TOWER = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
_TOWER |= {"image_size": 56, "patch_size": 14}
_SPECIAL = ["<pad>", "<eos>", "<bos>", "<unk>", "<image>", "<|image_pad|>", "<|video_pad|>", "<boi>", "<eoi>"]
_TEMPLATE = (
    "{%% for m in messages %%}{{ m.role }}: {%% for p in m.content %%}{{ p.text if p.type == 'text' else '%s' }}"
    "{%% endfor %%}<eos>{%% endfor %%}assistant:"
)


def _tokenizer(**named):
    """As SentencePiece's, whose pieces lose their space when they are decoded one by one."""
    words = (f"▁{a}{b}" for a in "abcdefgh" for b in string.ascii_lowercase)
    pieces = [*_SPECIAL, "▁", *string.printable[:94], *words][:256] + [f"<0x{at:02X}>" for at in range(256)]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=3, byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.Metaspace(), decoders.Sequence(steps)
    backend.add_special_tokens(_SPECIAL)
    usual = {"pad_token": "<pad>", "eos_token": "<eos>", "bos_token": "<bos>"}
    return tf.TokenizersBackend(tokenizer_object=backend, extra_special_tokens=named, **usual)


def _gemma3():
    text = _TEXT | {"head_dim": 32, "sliding_window": 8, "layer_types": ["sliding_attention", "full_attention"]}
    ids = {"image_token_index": 4, "boi_token_index": 7, "eoi_token_index": 8}
    config = tf.Gemma3Config(text_config=text, vision_config=_TOWER, mm_tokens_per_image=4, **ids)
    tokenizer = _tokenizer(image_token="<image>", boi_token="<boi>", eoi_token="<eoi>")
    pictures = tf.Gemma3ImageProcessor(size={"height": 56, "width": 56})
    return config, tf.Gemma3Processor(pictures, tokenizer, chat_template=_TEMPLATE % "<boi>", image_seq_length=4)


def _qwen2_5_vl():
    text = _TEXT | {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 6, 6]}}
    tower = {"depth": 2, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
    ids = {"image_token_id": 5, "video_token_id": 6, "vision_start_token_id": 7, "vision_end_token_id": 8}
    config = tf.Qwen2_5_VLConfig(text_config=text, vision_config=tower | {"fullatt_block_indexes": [1]}, **ids)
    parts = tf.Qwen2VLImageProcessor(max_pixels=28 * 28 * 40), _tokenizer(), tf.Qwen2VLVideoProcessor()
    return config, tf.Qwen2_5_VLProcessor(*parts, chat_template=_TEMPLATE % "<boi><|image_pad|><eoi>")


def _llava():
    config = tf.LlavaConfig(
        vision_config=tf.CLIPVisionConfig(**_TOWER), text_config=tf.LlamaConfig(**_TEXT), image_token_index=4
    )
    pictures = tf.CLIPImageProcessor(size={"shortest_edge": 56}, crop_size={"height": 56, "width": 56})
    options = {"patch_size": 14, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    return config, tf.LlavaProcessor(pictures, _tokenizer(), chat_template=_TEMPLATE % "<image>", **options)


def _internvl():
    tower = _TOWER | {"image_size": [56, 56], "patch_size": [14, 14]}
    config = tf.InternVLConfig(vision_config=tower, text_config=tf.Qwen2Config(**_TEXT), image_token_id=4)
    names = {"context_image_token": "<image>", "video_token": "<|video_pad|>"}
    tokenizer = _tokenizer(start_image_token="<boi>", end_image_token="<eoi>", **names)
    pictures = tf.GotOcr2ImageProcessor(size={"height": 56, "width": 56}, max_patches=6)
    parts = pictures, tokenizer, tf.InternVLVideoProcessor()
    return config, tf.InternVLProcessor(*parts, image_seq_length=4, chat_template=_TEMPLATE % "<image>")


def _paligemma():
    """As released, it has no chat template. Its processor adds the location tokens to the vocabulary."""
    text = _TEXT | {"model_type": "gemma", "head_dim": 32, "vocab_size": 2048}
    tower = _TOWER | {"model_type": "siglip_vision_model", "vision_use_head": False}
    config = tf.PaliGemmaConfig(vision_config=tower, text_config=text, image_token_index=4, projection_dim=64)
    pictures = tf.SiglipImageProcessor(size={"height": 56, "width": 56}, image_seq_length=16)
    return config, tf.PaliGemmaProcessor(pictures, _tokenizer(image_token="<image>"))


def build(name, folder):
    config, processor = globals()[f"_{name}"]()
    torch.manual_seed(0)
    model = tf.AutoModelForImageTextToText.from_config(config)
    model.lm_head.weight.data[256:] = 0  # so that it writes no stray bytes
    model.to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
