"""Jobs against Azurite. `place` is the `DataConfig` keywords of its container."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor

from azure.storage.blob import ContainerClient

from benchmarks import bare


def sdk_download(setting, place):
    """Seconds for the SDK, with its defaults, to copy the container to files."""
    login = {"account_name": place["access_key"], "account_key": place["secret_key"]}
    client = ContainerClient(f"http://{place['endpoint']}", place["bucket"], login)
    blobs = list(client.list_blobs())

    def download(number):
        with open(folder / str(number), "wb") as file:
            if client.download_blob(blobs[number].name).readinto(file) != blobs[number].size:
                raise OSError(f"{blobs[number].name} came with another size.")

    while True:
        folder, start = setting.new_folder(), time.perf_counter()
        with ThreadPoolExecutor(bare.THREADS) as pool:
            list(pool.map(download, range(len(blobs))))
        seconds = time.perf_counter() - start
        shutil.rmtree(folder)
        yield {"value": seconds, "seconds": seconds}
