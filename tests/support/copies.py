"""The two ways to copy an object. The copy shares `kept`, such as a transport, with the original."""

import copy
import io
import pickle


def deep_copied(original, kept=None):
    return copy.deepcopy(original, {id(kept): kept})


def pickled(original, kept=Ellipsis):
    stream = io.BytesIO()
    writer = pickle.Pickler(stream)
    writer.persistent_id = lambda each: "kept" if each is kept else None
    writer.dump(original)
    reader = pickle.Unpickler(io.BytesIO(stream.getvalue()))
    reader.persistent_load = lambda _: kept
    return reader.load()
