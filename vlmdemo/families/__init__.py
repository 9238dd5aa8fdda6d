"""Everything that differs between models. Importing this package does not import torch.

A family is a group of models with one architecture and one way of preprocessing, such as Qwen3-VL. The modules here
define what a family must provide, and each subpackage provides it for one family. Start with `family.py`.
"""
