"""Tiny checkpoints that both vLLM and our engine can load.

vLLM reads more of a config than we do, so these have the further keys that the releases have.
"""

import json
import re
import shutil
from pathlib import Path

from transformers.models import molmo2

from tests.tiny import VARIANTS, edit_json
from vlmdemo.cli.doctor.tiny import write_tiny
from vlmdemo.families.catalog import find_release
from vlmdemo.families.files import read_json

_HEAD_DIM = 64  # vLLM's attention kernels do not take the 16 of the other tiny checkpoints.


def build(name, folder):
    """Write the tiny checkpoint of this name into the folder, and return the folder."""
    model_id, decoder_changes = VARIANTS[name]
    write_tiny(find_release(model_id), folder, head_dim=_HEAD_DIM, **decoder_changes)
    complete = {"qwen3_vl": _complete_qwen3_vl, "molmo2": _complete_molmo2, "isaac": _complete_isaac}[name]
    config = read_json(folder / "config.json")
    complete(config, folder)
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def _complete_qwen3_vl(config, folder):
    config["architectures"] = ["Qwen3VLForConditionalGeneration"]


def _complete_isaac(config, folder):
    config["architectures"] = ["IsaacForConditionalGeneration"]
    config |= config["text_config"]  # The releases state the decoder's keys twice.
    # As in Isaac-0.2-2B-Preview. Taken at its word, this gives the wrong positions in two ways.
    config["text_config"]["rope_scaling"] = {"rope_type": "default", "mrope_section": None, "mrope_interleaved": True}


def _complete_molmo2(config, folder):
    ids = {token["content"]: token["id"] for token in read_json(folder / "tokenizer.json")["added_tokens"]}
    config["architectures"] = ["Molmo2ForConditionalGeneration"]
    config |= {"image_col_id": ids["<im_col>"], "image_low_res_id": ids["<im_low>"]}
    config["text_config"] |= {
        "hidden_act": "silu",
        "layer_norm_eps": 1e-6,
        "norm_after": False,
        "qk_norm_type": "qwen3",
        "qkv_bias": False,
        "rope_scaling_layers": None,
        "use_qk_norm": True,
    }
    config["vit_config"] |= {
        "hidden_act": "gelu_pytorch_tanh",
        "image_default_input_size": [378, 378],
        "image_num_pos": 729,
        "layer_norm_eps": 1e-6,
    }
    config["adapter_config"] |= {"hidden_act": "silu", "pooling_attention_mask": True}
    _add_molmo2_code(config, folder)


def _add_molmo2_code(config, folder):
    """Add the Python code that vLLM expects in a Molmo2 checkpoint.

    The processors for images and video are those of our transformers, since vLLM's may be too old to have them.
    """
    shutil.copyfile(Path(__file__).with_name("molmo2_code.py"), folder / "molmo2_code.py")
    for name in ("image_processing_molmo2.py", "video_processing_molmo2.py"):
        source = Path(molmo2.__file__).with_name(name).read_text()
        source = source.replace("from ...", "from transformers.")
        # This decorator finds a class's model by its path within transformers.
        (folder / name).write_text(re.sub(r"(?m)^ *@auto_docstring\n", "", source))
    config["auto_map"] = {"AutoConfig": "molmo2_code.Molmo2Config"}
    auto_map = {
        "AutoProcessor": "molmo2_code.Molmo2Processor",
        "AutoImageProcessor": "image_processing_molmo2.Molmo2ImageProcessor",
        "AutoVideoProcessor": "video_processing_molmo2.Molmo2VideoProcessor",
    }
    for name in ("processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"):
        edit_json(folder / name, auto_map=auto_map)
