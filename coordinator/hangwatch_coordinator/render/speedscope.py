"""Writes a profile's stacks in the file format of speedscope."""

from functools import cache

from hangwatch_coordinator.model.documents import FlameGraphDocument, ProfileDocument

_ROLES = {"training": "", "workers": ": DataLoader workers", "other": ": other threads"}


def speedscope_document(job: ProfileDocument, stacks: FlameGraphDocument) -> dict[str, object]:
    """Return the file's JSON. Equal stacks are merged, so the samples' order means nothing."""

    @cache
    def path(call: int) -> list[int]:
        frames = []
        while call >= 0:
            call, frame = stacks["calls"][call]
            frames.append(frame)
        return frames[::-1]

    profiles = []
    for view in stacks["views"]:
        for role, pairs in view["roles"].items():
            samples, weights = zip(*sorted((path(call), s) for call, s in pairs), strict=True)
            profiles.append(
                {
                    "type": "sampled",
                    "name": view["title"] + _ROLES[role],
                    "unit": "seconds",
                    "startValue": 0,
                    "endValue": round(sum(weights), 3),
                    "samples": samples,
                    "weights": weights,
                }
            )
    frames: list[dict[str, object]] = [
        {"name": f"{frame['function']} {frame['place']}".strip()}
        | ({"file": frame["file"], "line": frame["line"]} if frame["file"] else {})
        for frame in stacks["frames"]
    ]
    return {
        "$schema": "https://www.speedscope.app/file-format-schema.json",
        "name": job["name"],
        "exporter": "hangwatch",
        "activeProfileIndex": 0,
        "shared": {"frames": frames},
        "profiles": profiles,
    }
