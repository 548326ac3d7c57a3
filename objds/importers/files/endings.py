"""The attribute type that a file's bytes get, by its extension."""

IMAGE_ENDINGS = "jpg jpeg jpe jfif png bmp gif webp tif tiff ppm pgm pbm pnm avif jp2"
AUDIO_ENDINGS = "wav flac mp3 ogg oga opus aiff aif au"
VIDEO_ENDINGS = "mp4 m4v mov mkv webm"

_ENDINGS = {
    "image": IMAGE_ENDINGS,
    "audio": f"{AUDIO_ENDINGS} m4a",
    "video": f"{VIDEO_ENDINGS} avi mpeg mpg",
    "pdf": "pdf",
    "nifti": "nii",
}
KIND_OF = {f".{ending}": kind for kind, endings in _ENDINGS.items() for ending in endings.split()}
"""Each is the name of a Hugging Face feature, in lower case."""
