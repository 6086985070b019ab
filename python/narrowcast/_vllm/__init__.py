"""The plug-in for vLLM. It uses only narrowcast's public names, and only `internals` imports vLLM.

vLLM builds, shards and loads each layer as it always does. Before it rearranges the weights for its own
kernels, `takeover` gives the layers that narrowcast runs a method of ours.
"""

import functools
import importlib.metadata
import logging

# vLLM shows what the children of its logger say.
log = logging.getLogger("vllm.narrowcast")


def switch_on(*, also_untuned: bool) -> None:
    try:
        from narrowcast._vllm import fusion, internals, online, takeover

        internals.hook(fusion.Fusion(), functools.partial(takeover.take_over, also_untuned=also_untuned))
    except (ImportError, AttributeError) as error:
        release = importlib.metadata.version("vllm")
        log.warning(
            "narrowcast steps aside, since vLLM %s has moved a name that it needs: %s", release, error
        )
    else:
        online.register()
