"""What the plug-ins for inference engines share. No model has code of its own here.

An engine builds a model, fills it through `load_weights`, and post-processes it. A `blueprint`
remembers it as built, and a `trace` of the loader says where each of a version's bytes belongs.
`cold` fills it at the start, `update` again while it serves, and `rank` is what the plug-ins call.
"""
