"""rapidocr reads a page. The arguments are its detector, classifier and recogniser, and a file for the results."""

import sys

import numpy as np
from PIL import Image, ImageDraw
from rapidocr import RapidOCR

*models, output = sys.argv[1:]
lines = ["Invoice 2048 is due in March", "Forty boxes of green tea", "Total: 1,375.20"]
page = Image.new("RGB", (480, 180), "white")
ImageDraw.Draw(page).multiline_text((16, 16), "\n".join(lines), "black", font_size=28, spacing=22)
paths = {f"{part}.model_path": path for part, path in zip(("Det", "Cls", "Rec"), models, strict=True)}
result = RapidOCR(params=paths)(np.asarray(page))
np.savez(output, text=result.txts, boxes=result.boxes, scores=result.scores)
