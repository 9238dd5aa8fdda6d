# Unbuilt: this file has never been run through Docker.
#   docker build -t vlmdemo .
#   docker run --gpus all -p 127.0.0.1:7860:7860 -v vlmdemo:/data vlmdemo --model Qwen/Qwen3-VL-4B-Instruct
FROM python:3.12-slim

# For letters beyond Latin in the pictures that the commands draw, and in PDFs that embed no fonts.
RUN apt-get update && apt-get install -y --no-install-recommends fonts-dejavu-core fonts-noto-cjk \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /source
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt
COPY pyproject.toml README.md LICENSE ./
COPY assets assets
COPY docs docs
COPY vlmdemo vlmdemo
RUN pip install --no-cache-dir . && useradd --create-home vlmdemo && install -d -o vlmdemo /data

USER vlmdemo
WORKDIR /data
ENV GRADIO_SERVER_NAME=0.0.0.0 HF_HOME=/data/huggingface VLMDEMO_DATA_DIR=/data
VOLUME /data
EXPOSE 7860
# A vlmdemo.toml in /data is named, if there is one, so that it may list servers and keys.
ENTRYPOINT ["sh", "-c", "[ -f /data/vlmdemo.toml ] && export VLMDEMO_SETTINGS=\"${VLMDEMO_SETTINGS:-/data/vlmdemo.toml}\"; exec vlmdemo \"$@\"", "vlmdemo"]
