"""The results, as a JSON file that later runs add to.

    {"size": BYTES, "trials": {TRIAL: {SYSTEM: ENTRY}}, "simulated": {LINKS: {READERS: SECONDS}}}

An entry has `rounds`, `not_run` or `failed`.
"""

import json
import os
import platform
import time
from statistics import median


class Results:
    def __init__(self, path):
        self._path = path
        self.data = {"size": None, "trials": {}}
        if path is not None and path.exists():
            try:
                saved = json.loads(path.read_text())
                self.data = {**saved, "size": saved["size"], "trials": saved["trials"]}
            except (OSError, ValueError, KeyError, TypeError) as error:
                raise SystemExit(f"{str(path)!r} holds no results: {error!r}") from None

    def entry(self, trial, system):
        return self.data["trials"].get(trial.name, {}).get(system, {})

    def rounds(self, trial, system):
        return self.entry(trial, system).get("rounds", [])

    def median(self, trial, system, figure=lambda record: record["seconds"]):
        rounds = self.rounds(trial, system)
        return median(map(figure, rounds)) if rounds else None

    def put(self, trial, system, **entry):
        self.data["trials"].setdefault(trial.name, {})[system] = {
            "date": time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()),
            "cores": len(os.sched_getaffinity(0)),
            "kernel": platform.release(),
            **entry,
        }
        self.save()

    def simulated(self, links):
        times = self.data.get("simulated", {}).get(links, {})
        return dict(sorted((int(readers), seconds) for readers, seconds in times.items()))

    def put_simulated(self, links, readers, seconds):
        self.data.setdefault("simulated", {}).setdefault(links, {})[str(readers)] = seconds
        self.save()

    def save(self):
        if self._path is not None:
            partial = self._path.with_name(f"{self._path.name}.partial")
            partial.write_text(json.dumps(self.data, indent=1) + "\n")
            partial.replace(self._path)  # So that Ctrl-C cannot cost the earlier results.
