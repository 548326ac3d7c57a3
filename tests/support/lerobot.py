"""Small datasets in LeRobot's layouts 2.1 and 3.0."""

import json

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from tests.support.videos import decoded_from_start, footage, write_video

CAMERAS = {"observation.images.top": (96, 64), "observation.images.wrist": (48, 48)}
TASKS = ["pick the cube", "öffne die Tür"]
LENGTHS = [11, 20, 8]
_CODEC = ("libx264", {"g": "2"})


def write_lerobot(folder, version, lacking=0):
    """Episode 1's videos are `lacking` frames. Returns each camera's frames."""
    episodes = np.repeat(np.arange(3), LENGTHS)
    table = pa.table(
        {
            "action": pa.array([[at, -at] for at in range(len(episodes))], pa.list_(pa.float32())),
            "frame_index": np.concatenate(list(map(np.arange, LENGTHS))),
            "episode_index": episodes,
            "task_index": episodes % 2,
        }
    )
    filmed = [LENGTHS[0], LENGTHS[1] - lacking, LENGTHS[2]]
    bounds, entries = (
        np.cumsum([0, *filmed]),
        [{"episode_index": at, "length": LENGTHS[at]} for at in range(3)],
    )
    features = {name: {"dtype": "video", "shape": [*size[::-1], 3]} for name, size in CAMERAS.items()}
    features["action"] = {"dtype": "float32", "shape": [2]}
    info = {"codebase_version": f"v{version}", "fps": 30, "chunks_size": 2, "features": features}
    frames = {name: [] for name in CAMERAS}

    def place(name):
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        return folder / name

    if version == "3.0":
        info["data_path"] = "data/chunk-{chunk_index:03d}/file-{file_index:03d}.parquet"
        info["video_path"] = "videos/{video_key}/chunk-{chunk_index:03d}/file-{file_index:03d}.mp4"
        pq.write_table(table, place("data/chunk-000/file-000.parquet"))
        for name, size in CAMERAS.items():
            path = write_video(
                place(f"videos/{name}/chunk-000/file-000.mp4"), footage(bounds[-1], size), _CODEC
            )
            frames[name] = decoded_from_start(path)
            for at, entry in enumerate(entries):
                times = {"from_timestamp": bounds[at] / 30, "to_timestamp": bounds[at + 1] / 30}
                entry |= {
                    f"videos/{name}/{key}": value
                    for key, value in {"chunk_index": 0, "file_index": 0, **times}.items()
                }
                entry |= {"data/chunk_index": 0, "data/file_index": 0}
        pq.write_table(pa.Table.from_pylist(entries), place("meta/episodes/chunk-000/file-000.parquet"))
        pq.write_table(
            pa.table({"task_index": [0, 1], "__index_level_0__": TASKS}), place("meta/tasks.parquet")
        )
    else:
        info["data_path"] = "data/chunk-{episode_chunk:03d}/episode_{episode_index:06d}.parquet"
        info["video_path"] = "videos/chunk-{episode_chunk:03d}/{video_key}/episode_{episode_index:06d}.mp4"
        for at in range(3):
            pq.write_table(
                table.filter(episodes == at), place(f"data/chunk-00{at // 2}/episode_00000{at}.parquet")
            )
            for name, size in CAMERAS.items():
                path = place(f"videos/chunk-00{at // 2}/{name}/episode_00000{at}.mp4")
                frames[name] += decoded_from_start(
                    write_video(path, footage(filmed[at], size, bounds[at]), _CODEC)
                )
        place("meta/episodes.jsonl").write_text("\n".join(map(json.dumps, entries)))
        tasks = [json.dumps({"task_index": at, "task": task}) for at, task in enumerate(TASKS)]
        place("meta/tasks.jsonl").write_text("\n".join(tasks))
    place("meta/info.json").write_text(json.dumps(info))
    place("meta/stats.json").write_text(json.dumps({"action": {"mean": [19, -19]}}))
    return frames
