"""What the GPU back ends share. Nothing here imports Triton or needs a card.

``tasks.py`` turns a program into cuBLAS calls, passes over all tokens, and one time loop.
``call.py`` holds one call's tensors and runs the cuBLAS tasks. ``regimes.py`` says which kind of
kernel takes the loop. A back end supplies the kernels. ``shaped.py`` does all that for a shaped
program.
"""
