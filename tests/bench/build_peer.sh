#!/bin/sh
# Builds the rival, llama.cpp, for this machine. The programs land in LLAMA_CPP_SOURCE/b/bin.
# Usage: build_peer.sh LLAMA_CPP_SOURCE [CUDA_ARCH | cpu]
set -eu
cd "$1"
target=${2:-90a-real}
if [ "$target" = cpu ]; then
    set -- -DGGML_CUDA=OFF
else
    set -- -DGGML_CUDA=ON -DCMAKE_CUDA_ARCHITECTURES="$target" -DGGML_CUDA_NCCL=OFF -DGGML_CUDA_FA_QUANTS=f16-f16
fi
cmake -B b -G Ninja -DCMAKE_BUILD_TYPE=Release -DBUILD_SHARED_LIBS=OFF "$@" \
    -DLLAMA_OPENSSL=OFF -DLLAMA_USE_PREBUILT_UI=OFF \
    -DLLAMA_BUILD_TESTS=OFF -DLLAMA_BUILD_EXAMPLES=OFF -DLLAMA_BUILD_APP=OFF
ninja -C b llama-server llama-bench llama-perplexity llama-quantize
