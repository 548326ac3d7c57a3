"""The attribute type that a file's bytes get, by its extension."""

IMAGE_ENDINGS = "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm pnm avif jp2"

_ENDINGS = {
    "image": IMAGE_ENDINGS,
    "audio": "wav flac mp3 ogg opus aiff aif au m4a",
    "video": "mp4 mkv mov avi webm mpeg mpg",
    "pdf": "pdf",
    "nifti": "nii",
}
KIND_OF = {f".{ending}": kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
"""Each is the name of a Hugging Face feature, in lower case."""
