"""Count the image processors in transformers that the probe can measure, each at its default settings.

Usage: python scripts/check_processors.py
"""

import tempfile
from collections import Counter
from pathlib import Path

import transformers
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES
from transformers.models.auto.modeling_auto import MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES

from vlmdemo.families.files import SettingsFiles
from vlmdemo.families.layout import Layout
from vlmdemo.families.other.measured import MeasuredGeometry

PICTURE_SIZE = (1400, 900)


def measure_default_layout(model_type: str) -> Layout:
    """Write the default settings files of a model type, and return the layout that is measured from them."""
    class_names = IMAGE_PROCESSOR_MAPPING_NAMES[model_type]
    image_processor = getattr(transformers, class_names.get("torchvision") or next(iter(class_names.values())))()
    with tempfile.TemporaryDirectory() as folder:
        image_processor.save_pretrained(folder)
        transformers.AutoConfig.for_model(model_type).save_pretrained(folder)
        geometry = MeasuredGeometry.from_files(SettingsFiles(Path(folder)))
    return geometry.lay_out_image(PICTURE_SIZE, budget=None)


def main() -> None:
    transformers.logging.set_verbosity_error()
    model_types = [name for name in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES if name in IMAGE_PROCESSOR_MAPPING_NAMES]
    counts = Counter[str]()
    for model_type in model_types:
        layout = measure_default_layout(model_type)
        print(f"{model_type}: {layout.basis}, {len(layout.crops)} crops, {layout.visual_tokens or 'unknown'} tokens")
        counts.update(crops=layout.basis == "measured", tokens=layout.visual_tokens > 0, grid=bool(layout.grids))
    print(f"Of {len(model_types)}: " + ", ".join(f"{name} for {count}" for name, count in counts.items()))


if __name__ == "__main__":
    main()
