"""Every logging set-up behind one face: `log.error(...)`, and what reached the sink."""

import functools
import io
import json
import logging
import logging.config
import logging.handlers
import queue
import types

import pytest
import structlog
from structlog.processors import JSONRenderer, add_log_level, format_exc_info
from structlog.stdlib import ProcessorFormatter

import kconflict

SETUPS = {}


class Sink(logging.Handler):
    def __init__(self):
        super().__init__()
        self.records = []

    def emit(self, record):
        self.records.append((record, self.format(record)))


@pytest.fixture
def app_logger():
    logger = logging.getLogger("app")
    logger.propagate = False
    yield logger
    logger.handlers.clear()
    logger.filters.clear()


@pytest.fixture
def sink(app_logger):
    sink = Sink()
    app_logger.addHandler(sink)
    app_logger.setLevel(logging.DEBUG)
    return sink


def setup(function):
    SETUPS[function.__name__] = function
    return function


class Stream(io.TextIOBase):
    """Keeps each line as a string of its own, so that reading them again copies nothing."""

    def __init__(self):
        self.lines = [""]

    def write(self, text):
        self.lines[-1:] = (self.lines[-1] + text).split("\n")


def parser():
    """Some tests read all lines after each of a hundred records, and some lines are huge."""
    return functools.cache(json.loads)


def native_chain(processors, level):
    out, parse = Stream(), parser()
    structlog.configure(
        processors=[*processors, JSONRenderer()],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.PrintLoggerFactory(out),
    )
    return structlog.get_logger().error, lambda: list(map(parse, out.lines[:-1]))


@setup
def native(level, options, logger, sink):
    return native_chain(
        [add_log_level, kconflict.DowngradeConflicts(**options), format_exc_info], level
    )


@setup
def native_first(level, options, logger, sink):
    return native_chain(
        [kconflict.DowngradeConflicts(**options), add_log_level, format_exc_info], level
    )


@setup
def native_last(level, options, logger, sink):
    earlier = [add_log_level, format_exc_info, structlog.processors.EventRenamer("message")]
    return native_chain([*earlier, kconflict.DowngradeConflicts(**options)], level)


@setup
def native_after_dict_tracebacks(level, options, logger, sink):
    tracebacks = structlog.processors.ExceptionRenderer(
        structlog.tracebacks.ExceptionDictTransformer(show_locals=False)
    )
    return native_chain([add_log_level, tracebacks, kconflict.DowngradeConflicts(**options)], level)


def over_stdlib(processors, sink, parse):
    structlog.configure(
        processors=[add_log_level, *processors],
        wrapper_class=structlog.stdlib.BoundLogger,
        logger_factory=structlog.stdlib.LoggerFactory(),
    )

    def read():
        events = [parse(record, text) for record, text in sink.records]
        # The record and the event in it have to agree.
        assert [e["level"] for e in events] == [r.levelname.lower() for r, _ in sink.records]
        return events

    return structlog.get_logger("app").error, read


@setup
def stdlib_json(level, options, logger, sink):
    chain = [kconflict.DowngradeConflicts(**options), format_exc_info, JSONRenderer()]
    parse = parser()
    return over_stdlib([structlog.stdlib.filter_by_level, *chain], sink, lambda _, t: parse(t))


@setup
def stdlib_kwargs(level, options, logger, sink):
    chain = [kconflict.DowngradeConflicts(**options), structlog.stdlib.render_to_log_kwargs]
    return over_stdlib(chain, sink, lambda record, _: vars(record))


def formatted(processors, sink, **formatter):
    last = [ProcessorFormatter.remove_processors_meta, format_exc_info, JSONRenderer()]
    sink.setFormatter(ProcessorFormatter(processors=last, **formatter))
    chain = [*processors, ProcessorFormatter.wrap_for_formatter]
    parse = parser()
    return over_stdlib(chain, sink, lambda _, text: parse(text))


@setup
def stdlib_formatter(level, options, logger, sink):
    return formatted([kconflict.DowngradeConflicts(**options)], sink)


@setup
def processor_and_install(level, options, logger, sink):
    kconflict.install(**options)
    return stdlib_kwargs(level, options, logger, sink)


@setup
def structlog_with_install_alone(level, options, logger, sink):
    kconflict.install(**options)
    return formatted([], sink)


def plain(logger, sink):
    def error(message, exc_info=None, **fields):
        logger.error(message, exc_info=exc_info, extra=fields)

    return error, lambda: [{**vars(r), "level": r.levelname.lower()} for r, _ in sink.records]


@setup
def installed(level, options, logger, sink):
    kconflict.install(**options)
    return plain(logger, sink)


@setup
def dict_config(level, options, logger, sink):
    logging.config.dictConfig(
        {
            "version": 1,
            "disable_existing_loggers": False,
            "filters": {"conflicts": {"()": "kconflict.ConflictFilter", **options}},
            "handlers": {"sink": {"()": lambda: sink}},
            "loggers": {"app": {"level": level, "filters": ["conflicts"], "handlers": ["sink"]}},
        }
    )
    return plain(logger, sink)


@setup
def queue_handler(level, options, logger, sink):
    kconflict.install(**options)
    records = queue.SimpleQueue()
    logger.handlers[:] = [logging.handlers.QueueHandler(records)]
    error, read = plain(logger, sink)

    def drain():
        listener = logging.handlers.QueueListener(records, sink)
        listener.start()
        listener.stop()
        return read()

    return error, drain


@pytest.fixture(params=SETUPS)
def configure(request, app_logger, sink):
    def configure(level=logging.DEBUG, /, **options):
        app_logger.setLevel(level)
        error, read = SETUPS[request.param](level, options, app_logger, sink)
        levels = lambda: [event["level"] for event in read()]  # noqa: E731
        return types.SimpleNamespace(error=error, read=read, levels=levels)

    return configure
