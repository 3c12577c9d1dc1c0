#!/usr/bin/env bash
# Trains LeNet on all of Fashion-MNIST, getting the data and building Marvin first where needed.
# Arguments go on to `marvin train`. FASHION_MNIST_SOURCE names another folder or URL for the four .gz files.
set -euo pipefail
cd "$(dirname "$(readlink -f "${BASH_SOURCE[0]}")")/../.."

data=data/fashion-mnist
for file in "$data"/{train,test}-{images,labels}.tensor; do
  [[ -f $file ]] ||
    python3 models/lenet/fashion_mnist.py "$data" ${FASHION_MNIST_SOURCE:+--source "$FASHION_MNIST_SOURCE"}
done
[[ -x marvin ]] || ./compile.sh

exec ./marvin train models/lenet/net.json \
  --set "dataTrain.file_data=$data/train-images.tensor,$data/train-labels.tensor" \
  --set "dataTest.file_data=$data/test-images.tensor,$data/test-labels.tensor" \
  --set dataTest.batch_size=100 --set train.test_iter=100 --set train.test_interval=1000 \
  --set train.base_lr=0.01 --set train.display_iter=100 --set train.max_iter=10000 \
  --set train.path=runs/lenet-full "$@"
