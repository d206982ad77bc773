"""A server whose `Settings` and `Limits` come as JSON, and ways to slow it down or break it."""

import json
import logging
import signal
import sys
import time

from forerun.engine.scheduler import Scheduler
from forerun.loading.start import load_runtime
from forerun.runtime import Runtime
from forerun.server.access import Access
from forerun.server.host import reserve, serve
from forerun.server.service import Limits, Service
from forerun.settings import Settings


class Slow:
    """With a fixed gamma, each token takes 10 ms or more, so tests can catch replies under way."""

    def propose(self, token_ids, max_tokens):
        time.sleep(0.01)
        return [0]


def troubled(prepare):
    """A request with the stop string "hang" is prepared until it is cancelled."""

    def wrapper(runtime, prompt, options, cancelled=lambda: False):
        if options.stop == "no memory":
            raise MemoryError
        if options.stop == "hang":
            logging.info("hanging")
            while not cancelled():
                time.sleep(0.01)
            logging.info("cancelled")
        return prepare(runtime, prompt, options, cancelled)

    return wrapper


def break_the_loop(*_):
    Scheduler.schedule = lambda _: 1 / 0


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO)
    signal.signal(signal.SIGUSR1, break_the_loop)
    Runtime.prepare = troubled(Runtime.prepare)
    settings, limits = json.loads(sys.argv[1])
    settings = Settings(threads=1, share_replies=False, **settings)  # as `forerun serve` has it
    with reserve("127.0.0.1", 0) as port, load_runtime(settings) as runtime:
        serve(Service(runtime, Limits(**limits)), port, Access())
