"""Image files, good and bad; what Pillow makes of them; and a tiny image classifier."""

import io
import json
import struct
import warnings
import zlib

import numpy as np
import onnx
from onnx import helper, numpy_helper
from PIL import ExifTags, Image, ImageOps

LABELS = ["cat", "dog", "naïve", "猫", "fox", "owl"]
SIDE = 24
PREPROCESSOR = {"feature_extractor_type": "ConvNextFeatureExtractor", "size": SIDE}


def picture(width=61, height=47, seed=0, mode="RGB"):
    """Noise, which shows a wrong weight or a wrong order of passes best."""
    values = np.random.default_rng(seed).integers(0, 256, (height, width, 4), np.uint8)
    if mode == "I;16":
        return Image.fromarray(values[..., 0].astype(np.uint16) * (1 + values[..., 1] % 3))
    return Image.frombytes("CMYK" if mode == "CMYK" else "RGBA", (width, height), values).convert(
        mode
    )


def saved(image, kind="PNG", orientation=None, **options):
    if orientation is not None:
        (exif := Image.Exif())[ExifTags.Base.Orientation] = orientation
        options["exif"] = exif
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def chunk(kind, body=b""):
    return struct.pack(">I4s", len(body), kind) + body + struct.pack(">I", zlib.crc32(kind + body))


def png(width, height, rows, depth=8, colour=0, more=b""):
    header = chunk(b"IHDR", struct.pack(">IIBB3x", width, height, depth, colour))
    pixels = chunk(b"IDAT", zlib.compress(rows))
    return b"\x89PNG\r\n\x1a\n" + header + more + pixels + chunk(b"IEND")


def good_files():
    """By name: one of each kind of file that people have."""
    files = {f"PNG {x}": saved(picture(mode=x)) for x in ("1", "L", "LA", "P", "RGBA", "I;16")}
    files |= {f"JPEG {x}": saved(picture(mode=x), "JPEG") for x in ("L", "RGB", "CMYK")}
    rows = b"".join(b"\0" + np.random.default_rng(n).bytes(8 * 20) for n in range(9))
    frames = {"save_all": True, "append_images": [picture(seed=1)]}
    corner = picture().getpixel((30, 23))
    xmp = b'<x tiff:Orientation="8"/>'
    return files | {
        "PNG 16-bit RGBA": png(20, 9, rows, 16, 6),
        "PNG 16-bit grey and alpha": png(40, 9, rows, 16, 4),
        "PNG 2-bit grey": png(640, 9, rows, 2),
        "PNG with a short palette": png(160, 9, rows, 8, 3, chunk(b"PLTE", bytes(range(90)))),
        "PNG with a transparent colour": saved(picture(mode="P"), transparency=3),
        **{
            f"PNG {mode} with a transparent {key}": saved(picture(mode=mode), transparency=key)
            for mode, key in (("1", 0), ("L", 99), ("I;16", 100), ("I;16", 0), ("RGB", corner))
        },
        "PNG rotated": saved(picture(), orientation=5),
        "PNG animated": saved(picture(), **frames),
        "JPEG progressive": saved(picture(), "JPEG", progressive=True),
        "JPEG with restarts": saved(picture(), "JPEG", restart_marker_blocks=1),
        "JPEG rotated": saved(picture(), "JPEG", 6),
        "JPEG rotated by XMP": saved(picture(), "JPEG", xmp=xmp),
        "JPEG of no valid orientation": saved(picture(), "JPEG", 9),
        "JPEG with a video after it": saved(picture(), "JPEG") + b"ftyp\xff\xda" * 999,
        "JPEG of two pictures": saved(picture(), "MPO", **frames),
        "WebP": saved(picture(), "WEBP"),
        "WebP lossless": saved(picture(), "WEBP", lossless=True),
        "WebP with alpha, rotated": saved(picture(mode="RGBA"), "WEBP", 7),
        "WebP animated": saved(picture(), "WEBP", **frames),
    }


def _claiming(jpeg, width, height, marker=b"\xff\xc0"):
    at = jpeg.index(marker) + 5
    return jpeg[:at] + struct.pack(">HH", height, width) + jpeg[at + 4 :]


def bad_files():
    """By name: a file, and what its refusal says."""
    jpeg, whole, webp = (saved(picture(), kind) for kind in ("JPEG", "PNG", "WEBP"))
    progressive = saved(picture(), "JPEG", progressive=True)
    scan = progressive[progressive.rindex(b"\xff\xda") : -2]
    huge = _claiming(progressive[:-2], 8000, 8000, b"\xff\xc2") + bytes(130_000)
    text = chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(1_000_000)))
    large_text = chunk(b"zTXt", b"k\0\0" + zlib.compress(bytes(9_000_000)))
    extended = saved(picture(), "WEBP", 1)
    return {
        "empty": (b"", "an empty file"),
        "GIF": (saved(picture(), "GIF"), "expected a JPEG, PNG or WebP image, .* b'GIF8"),
        "PostScript": (b"%!PS-Adobe-3.0 EPSF-3.0\n", "expected a JPEG, PNG or WebP"),
        "half a JPEG": (jpeg[: len(jpeg) // 2], "truncated"),
        "half a PNG": (whole[: len(whole) // 2], "truncated"),
        "half a WebP": (webp[: len(webp) // 2], "truncated"),
        "PNG with a changed byte": (whole[:500] + b"?" + whole[501:], "checksum"),
        "PNG with a bad filter": (png(1, 1, b"\7\0"), "corrupt"),
        "WebP of noise": (webp[:30] + b"\xff" * (len(webp) - 30), "corrupt"),
        "JPEG with no tables": (jpeg.replace(b"\xff\xdb", b"\xff\xfe"), "corrupt"),
        "PNG bomb": (png(9000, 9000, bytes(9000 * 1126), 1), "at most 67108864 .* 9000x9000"),
        "JPEG bomb": (_claiming(jpeg, 30_000, 30_000), "got 30000x30000"),
        "WebP bomb": (extended[:24] + b"\xff\x3f\0" * 2 + extended[30:], "got 16384x16384"),
        "long PNG": (png(40_000, 1, bytes(40_001)), "32768 on a side"),
        "PNG of no width": (png(0, 1, b"\0"), "a size of 0x1"),
        "PNG that lacks a row": (png(8, 8, bytes(9 * 7)), "too little data for the 8x8"),
        "JPEG that lies": (_claiming(jpeg, 8000, 8000), "too little data for the 8000x8000"),
        "WebP that lies": (extended[:24] + b"\xff\x03\0" * 2 + extended[30:], "corrupt"),
        "JPEG of many scans": (progressive[:-2] + scan * 300 + b"\xff\xd9", "at most 256 prog"),
        "huge progressive JPEG": (huge + scan * 20 + b"\xff\xd9", "at most 16 progressive"),
        "JPEG of comments": (jpeg[:2] + b"\xff\xfe\0\2" * 70_000 + jpeg[2:], "65536 segments"),
        "JPEG of padding": (jpeg[:2] + b"\xff" * 70_000 + jpeg[2:], "between its headers"),
        "PNG of chunks": (png(1, 1, b"\0\0", more=chunk(b"abCd") * 70_000), "65536 chunks"),
        "PNG of texts": (png(1, 1, b"\0\0", more=text * 300), "256 compressed chunks"),
        "PNG of one long text": (png(1, 1, b"\0\0", more=large_text), "too large"),
    }


def upright(file):
    """As transformers' `load_image`."""
    with warnings.catch_warnings(action="ignore"):
        return ImageOps.exif_transpose(Image.open(io.BytesIO(file))).convert("RGB")


def pixel_values(file):
    """For PREPROCESSOR."""
    image, edge = upright(file), int(SIDE / 0.875)
    width, height = (int(edge * each / min(image.size)) for each in image.size)
    left, top = (width - SIDE) // 2, (height - SIDE) // 2
    crop = image.resize((width, height), Image.BICUBIC).crop((left, top, left + SIDE, top + SIDE))
    return ((np.float32(crop) / 255 - 0.5) / 0.5).transpose(2, 0, 1)


def _weights(label_count):
    return np.random.default_rng(0).normal(0, 0.1, (label_count, 3, SIDE, SIDE)).astype("f")


def logits_of(file, label_count=len(LABELS)):  # noqa: B008
    return (_weights(label_count) * pixel_values(file)).sum((1, 2, 3))


def probabilities_of(file):
    powers = np.exp(logits_of(file))
    return powers / powers.sum()


def write_classifier(folder, labels=LABELS, preprocessor=PREPROCESSOR, dtype="float32", **config):
    """Its axes are all dynamic, as optimum exports them."""
    kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
    graph = helper.make_graph(
        [
            helper.make_node("Conv", ["pixel_values", "w"], ["map"]),
            helper.make_node("ReduceMean", ["map"], ["logits"], axes=[2, 3], keepdims=0),
        ],
        "classifier",
        [helper.make_tensor_value_info("pixel_values", kind, ["batch", "colours", "h", "w"])],
        [helper.make_tensor_value_info("logits", kind, ["batch", len(labels)])],
        [numpy_helper.from_array(_weights(len(labels)).astype(dtype), "w")],
    )
    folder.mkdir(parents=True)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, folder / "model.onnx")
    names = {"architectures": ["ResNetForImageClassification"], "id2label": dict(enumerate(labels))}
    (folder / "config.json").write_text(json.dumps(names | config))
    (folder / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return folder
