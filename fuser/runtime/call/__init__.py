"""One straight-line Python function, a `script`, for each mix of argument types.

`caller` writes it, and `direct` leaner ones for torch.compile. It checks its `arguments`, and then
runs a device's steps. `mismatches` says why they do not fit, `sharing` handles those that overlap,
and `gradients` refuses those that autograd follows.
"""
