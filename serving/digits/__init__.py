"""The demo's model and the digits it was not trained on, both made by scripts/train_digits.py.

The images are from "Optical Recognition of Handwritten Digits" by E. Alpaydin and C. Kaynak (1998),
of the UCI Machine Learning Repository, in the copy that scikit-learn ships.
"""

from pathlib import Path

# `image` float32 [batch,1,8,8], with pixels from 0 to 1, gives `logits` float32 [batch,10].
MODEL_PATH = Path(__file__).with_name("digits.onnx")

# `images` float32 [360,1,8,8] and `labels` int64 [360].
HELD_OUT_PATH = Path(__file__).with_name("held_out.npz")
