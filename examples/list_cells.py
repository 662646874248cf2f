"""Print each slide's five most abnormal cells: python list_cells.py SLIDE..."""

import sys

import cervscan

screener = cervscan.Screener()
for path in sys.argv[1:]:
    try:
        result = screener.detect(path)
    except cervscan.SlideError as error:
        print(error)
        continue
    print(f"{path}: {result.status}, priority {result.priority}. {result.reason}")
    top = result.detections[:5]
    for name, abnormality, box in zip(top.classes, top.abnormality, top.boxes_level0, strict=True):
        print(f"  {name:7} {abnormality:.2f} at {box[0]:.0f}, {box[1]:.0f}")
