"""Small copies of a site's images, which a page holds as data URLs."""

import base64

import pyarrow as pa

from fedsift.core.arrays import Indices
from fedsift.data.images.decoding import Picture, encode_image, open_picture
from fedsift.data.site_data import SiteData

_PIXELS = 96  # of the longer side


def thumbnails(site: SiteData, places: Indices, cells: pa.Table | None) -> list[str] | None:
    """Return the images of some rows, or None if the site has no images.

    Args:
        site: The site's rows.
        places: Which of them.
        cells: Those rows of the user's table, if there is one.

    Returns:
        A data URL for each row. It is empty if the image can no longer be read.
    """
    sheet = site.sheet
    has_pixels = site.features.ndim == 4
    pictures: list[Picture | None]
    if sheet and sheet.paths:
        pictures = [sheet.paths[place] for place in places]
    elif sheet and sheet.image and cells:
        pictures = cells[sheet.image].to_pylist()
    elif has_pixels:
        pictures = list(site.features[places])
    else:
        return None

    urls = [_data_url(picture) for picture in pictures]
    if has_pixels and not all(urls):  # a cluster's worker may have the pixels, but not the file
        images = site.features[places]
        urls = [url or _data_url(pixels) for url, pixels in zip(urls, images, strict=True)]
    return urls


def _data_url(picture: Picture | None) -> str:
    assert picture is not None  # rows without one were skipped
    try:
        image = open_picture(picture, _PIXELS)
    except OSError:  # its file has gone since it was read
        return ""
    image.thumbnail((_PIXELS, _PIXELS))
    kind = "png" if max(image.size) < _PIXELS else "jpeg"
    return f"data:image/{kind};base64,{base64.b64encode(encode_image(image, kind)).decode()}"
