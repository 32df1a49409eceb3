"""If these fail, the rig is at fault and the other tests say nothing about weightwire."""

from tests.integrations.engines.support import models, servers


def test_the_engines_own_loader_gives_the_tokens_of_transformers(kind, tmp_path):
    folder = models.save("llama", tmp_path)
    server = servers.start(kind, folder)
    expected = models.greedy_tokens(folder)
    assert server.ready().tokens() == expected
    assert server.tokens() == expected, "from the prefix cache"
    assert len(server.rank_pids()) == 1
