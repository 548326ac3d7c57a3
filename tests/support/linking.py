"""HDF5 files in scientists' layouts, and a web server that honours ranges."""

import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import h5py
import numpy as np


def write_images(path, rows=60, first=0, **options):
    """Each row tells its number."""
    numbers = np.arange(first, first + rows)
    images = (numbers[:, None, None] * 3 + np.arange(64).reshape(8, 8)).astype("int16")
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        file.create_dataset("image", data=images, **(options or {"chunks": (4, 8, 8), "compression": "gzip"}))
        file["number"] = numbers
    return {"image": images, "number": numbers}


def write_simulations(path, shape=(3, 10, 12, 16), seed=0, **options):
    """As The Well lays them out. Returns the arrays by name."""
    draw, (runs, steps, *grid) = np.random.default_rng(seed), shape
    arrays = {
        "t0_fields/density": (draw.random(shape, "float32"), True, True),
        "t1_fields/velocity": (draw.random((*shape, 2), "float32"), True, True),
        "t0_fields/ground": (draw.random((runs, *grid), "float32"), True, False),
        "scalars/viscosity": (draw.random(runs), True, False),
        "scalars/gravity": (np.float64(9.8), False, False),
        "dimensions/time": (np.arange(steps) / 10, False, True),
        "dimensions/x": (np.linspace(0, 1, grid[0]), False, False),
    }
    path.parent.mkdir(parents=True, exist_ok=True)
    with h5py.File(path, "w") as file:
        for name, (values, by_run, by_step) in arrays.items():
            dataset = file.create_dataset(name, data=values, **(options if name.endswith("density") else {}))
            dataset.attrs.update(sample_varying=by_run, time_varying=by_step)
    return {name: values for name, (values, _, _) in arrays.items()}


def upload(path, config, name=None):
    """Beside the dataset, in its own bucket or store folder. Returns the URL."""
    store, key = config.root_store(), f"sources/{name or path.name}"
    store.prepare()
    store.put(key, [path.read_bytes()])
    return store.url(key)


@contextmanager
def web_server(folder):
    """Has `url` and the `requests` that came. Set `ranges` to False, or `redirect` to another server's URL."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_GET(self):
            server.requests.append(self.headers)
            path = folder / self.path.lstrip("/")
            server.paths.append(self.path)
            if server.redirect and self.path.startswith(server.redirected):
                return self.reply(302, b"", Location=server.redirect + self.path)
            if server.failures:
                server.failures -= 1
                return self.reply(503, b"")
            if not path.is_file():
                return self.reply(404, b"")
            data, tag = path.read_bytes(), f'"{path.stat().st_mtime_ns}"'
            if not server.ranges:
                return self.reply(200, data)
            first, last = map(int, re.findall(r"\d+", self.headers["Range"]))
            stated = f"bytes {first}-{min(last, len(data) - 1)}/{len(data)}"
            return self.reply(206, data[first : last + 1], ETag=tag, **{"Content-Range": stated})

        def reply(self, status, body, **headers):
            self.send_response(status)
            for name, value in {**headers, "Content-Length": len(body)}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.requests, server.ranges, server.redirect, server.failures = [], True, None, 0
        server.paths, server.redirected = [], "/"
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def fail_after_shards(proxy, count):
    """Gives the uploads of shards that got through, and a call that ends the failures."""
    stored, broken = [], [True]

    def fail_late(request):
        if broken and len(stored) >= count:
            request.fail(500)
        else:
            stored.append(request)

    proxy.hook(fail_late, method="PUT", path="/shards/", times=None)
    return stored, broken.clear
