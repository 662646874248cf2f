"""Starting `cervscan review` on loopback, and using it as its pages do."""

import html
import json
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx


@contextmanager
def station(folder, *options):
    """Yield the link that a station prints, and its process."""
    command = [sys.executable, "-m", "cervscan", "review", *map(str, (folder, *options))]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip(), process
        finally:
            process.kill()


class Reviewer(httpx.Client):
    def __init__(self, link, name=None, **options):
        origin = re.match("https?://[^/]+", link)[0]
        super().__init__(base_url=origin, headers={"origin": origin}, trust_env=False, **options)
        self.timeout = 30
        self.get(link)
        if name:
            self.post("/sign-in", data={"name": name})

    def links(self):
        found = re.findall(r'<a href="(/slide/\w+)">(.*?)</a>', self.get("/").text)
        return {html.unescape(name): link for link, name in found}

    def states(self):
        found = re.findall(
            r'<tr class="[^"]* ([\w-]+)".*?<a [^>]*>(.*?)</a>', self.get("/").text, re.S
        )
        return {html.unescape(name): state for state, name in found}

    def open(self, name):
        text = self.get(self.links()[name]).text
        return OpenSlide(self, text, json.loads(re.search('id="slide">(.*?)</script>', text)[1]))


class OpenSlide:
    def __init__(self, reviewer, text, values):
        self.reviewer, self.text, self.values = reviewer, text, values
        self.listed = values["listed"]

    def get(self, path, **query):
        query = {"result": self.values["result"]} | query
        return self.reviewer.get(f"{self.values['link']}/{path}", params=query)

    def post(self, path, content):
        query = {"result": self.values["result"]}
        return self.reviewer.post(f"{self.values['link']}/{path}", params=query, json=content)

    def decide(self, cells, name):
        changes = [{"id": id_, "name": name, "box": box, "plane": 0} for id_, _, box in cells]
        return self.post("decisions", changes)

    def decisions(self):
        return {id_: each["name"] for id_, each in self.post("decisions", []).json().items()}

    def sign(self, category, **form):
        adequacy = "Satisfactory" if category else "Unsatisfactory"
        return self.post("sign-out", {"adequacy": adequacy, "category": category} | form)
