"""An encoder-decoder model is its encoder, with its decoder as two *companion* graphs.

CROSS, once for each input:

    hidden    FP32  [1, length, width]               the encoder's output
    gives the keys and values of each layer's cross-attention, under the names that STEP takes

STEP, once for each token, with those:

    token     INT64 [1, 1]
    earlier   INT32 [past]                           0, 1, 2 and so on: the rows that are written
    kv_cache  FP32  [capacity, 2 * layers, heads, head size]

    logits    FP32  [1, 1, vocabulary]
    kv_cache                                         the input, with the token's row written
"""

CROSS, STEP = "cross", "step"
HIDDEN, TOKEN, EARLIER, CACHE, LOGITS = "hidden", "token", "earlier", "kv_cache", "logits"
