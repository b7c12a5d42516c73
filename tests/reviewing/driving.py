"""Serve a review in a thread, and work its page as a person does."""

import secrets
import socket
import threading
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import uvicorn

from fedsift.core.decisions import DROPPED, UNSURE
from fedsift.core.evidence import NO_LABEL
from fedsift.reviewing.review import Review
from fedsift.reviewing.server import create_app
from fedsift.reviewing.views import RowViews

# The first frames let a dialog that has just closed say so. Then the page's own rule is asked.
_WAIT_UNTIL_SEEN = """async () => {
  const { wasSeenBy } = await import(new URL("scripts/attention.js", location));
  const nextFrame = () => new Promise(requestAnimationFrame);
  await nextFrame();
  do await nextFrame();
  while (!wasSeenBy(performance.now() - 5));
}"""


class Server:
    """A review that is served at ``address`` until `stop`."""

    def __init__(self, folder, port=0):
        self.token = secrets.token_hex()
        self.review = Review(Path(folder))
        listener = socket.create_server(("127.0.0.1", port))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, True)
        self.port = listener.getsockname()[1]
        self.address = f"http://127.0.0.1:{self.port}/{self.token}/"
        app = create_app(self.review, self.token)
        config = uvicorn.Config(app, log_config=None, lifespan="off", ws="none")
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()

    def stop(self):
        self._server.should_exit = True
        self._thread.join()

    def decisions(self):
        return decisions_of(self.review)


def decisions_of(review):
    """Return each decided row's answer in words, by the site and name that the page gives it."""
    words = dict(enumerate(review.classes)) | {UNSURE: "(unsure)", DROPPED: "(dropped)"}
    views = RowViews(review)
    rows = [views.summary(key) for key in np.flatnonzero(review.answers != NO_LABEL).tolist()]
    return {f"{row['name']} {row['origin']}": words[row["answer"]] for row in rows}


class Tab:
    """A review's page in the browser. ``tab["saved"]`` is the element with that id."""

    def __init__(self, page, address):
        self.page = page
        self.keyboard = page.keyboard
        page.goto(address)
        self.settle()

    def __getitem__(self, element_id):
        return self.page.locator(f"#{element_id}")

    def text(self, element_id):
        return self[element_id].text_content()

    def row(self):
        """Return the name and site of the row on the screen, as in `decisions_of`."""
        return self.page.text_content("#row-head h2")

    def settle(self):
        """Wait until nothing is being saved or loaded."""
        self.page.wait_for_selector("main[aria-busy=false]")

    def look(self):
        """Wait until a person could have seen what is on the screen."""
        self.settle()
        self.page.evaluate(_WAIT_UNTIL_SEEN)

    def press(self, *keys):
        for key in keys:
            self.keyboard.press(key)
        self.settle()

    def type_at(self, characters, start, gap=0.1):
        """Type keys that bear these times, in seconds, however late a busy machine sends them."""
        session = self.page.context.new_cdp_session(self.page)
        for index, character in enumerate(characters):
            key = {"key": character, "timestamp": start + index * gap}
            session.send("Input.dispatchKeyEvent", {"type": "keyDown", "text": character, **key})
            session.send("Input.dispatchKeyEvent", {"type": "keyUp", **key})
        session.detach()

    def click(self, element_id):
        self[element_id].click()
        self.settle()

    def decide(self, key):
        """Look at the row, press a key, and return which row it was."""
        self.look()
        row = self.row()
        self.press(key)
        return row

    def search(self, words):
        self.press("/")
        self.keyboard.press("Control+a")
        self.keyboard.type(words)
        self.press("Enter")

    def reload(self):
        self.page.reload()
        self.settle()

    @contextmanager
    def holding(self, pattern):
        """Keep the requests whose URLs match a pattern waiting, until the block ends."""
        held = []
        self.page.route(pattern, lambda route: held.append(route))
        yield
        while not held:
            self.page.wait_for_timeout(10)
        self.page.unroute(pattern)  # which sends on all that wait
        self.settle()
