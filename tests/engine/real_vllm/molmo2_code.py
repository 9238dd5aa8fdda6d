"""A stand-in for the config and processor classes that a Molmo2 release brings, which runs inside vLLM.

It only holds settings and passes pixels on. vLLM's own code writes the prompt's ids and runs the model.
"""

from transformers import BatchFeature, PreTrainedConfig, ProcessorMixin
from transformers.processing_utils import ImagesKwargs, ProcessingKwargs


class Molmo2Config(PreTrainedConfig):
    model_type = "molmo2"

    def __init__(self, text_config=None, vit_config=None, adapter_config=None, **settings):
        self.text_config = _build_sub_config(text_config)
        self.vit_config = _build_sub_config(vit_config)
        self.adapter_config = _build_sub_config(adapter_config)
        if text_config:
            self.text_config.rope_parameters = {"rope_type": "default", "rope_theta": text_config["rope_theta"]}
            self.vit_config.image_num_patch = (27, 27)
        super().__init__(**settings)


def _build_sub_config(settings):
    config = PreTrainedConfig()
    vars(config).update(settings or {})
    return config


# The release declares `max_crops` as an option of each call, so vLLM does not build a processor with a request's own.
class Molmo2ImagesKwargs(ImagesKwargs, total=False):
    max_crops: int | None


class Molmo2ProcessorKwargs(ProcessingKwargs, total=False):
    images_kwargs: Molmo2ImagesKwargs


class Molmo2Processor(ProcessorMixin):
    # These are the released values.
    image_use_col_tokens = True
    use_single_crop_col_tokens = False
    use_single_crop_start_token = True
    video_use_col_tokens = False
    use_frame_special_tokens = False

    def __init__(self, image_processor=None, video_processor=None, tokenizer=None, chat_template=None, **settings):
        super().__init__(image_processor, video_processor, tokenizer, chat_template=chat_template)

    def __call__(self, text=None, images=None, videos=None, max_crops=None, **options):
        # vLLM uses these ids only to blank out the placeholder of a video that it has processed.
        inputs = dict(self.tokenizer([" "], return_tensors="pt"))
        if images:
            max_crops = max_crops or self.image_processor.max_crops
            inputs |= self.image_processor(images, max_crops=max_crops, return_tensors="pt")
        if videos:
            inputs |= self.video_processor(videos[0], do_sample_frames=False, return_tensors="pt")
        return BatchFeature(inputs)
