"""Using a network that does not train: predictions, frozen encoders and ONNX.

Start at `predictor`.
"""
