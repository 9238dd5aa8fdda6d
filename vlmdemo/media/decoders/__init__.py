"""Decode pictures, PDFs and videos. Only a worker process imports these modules, and `probe` is their entry point.

`pdf` loads PDFium, and `animation` and the `video*` modules load FFmpeg. Those are large, and a photo needs neither,
so the other modules import them only inside the functions that use them.
"""
