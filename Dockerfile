# The coordinator and seeds. It has no torch: engines install weightwire into their own images.
FROM python:3.12-slim AS build
RUN python -m venv /opt/weightwire
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
RUN /opt/weightwire/bin/pip install --no-cache-dir "/source[cloud,redis,kubernetes]"

FROM python:3.12-slim
RUN useradd --uid 65532 --user-group --create-home --shell /usr/sbin/nologin weightwire
COPY --from=build /opt/weightwire /opt/weightwire
ENV PATH=/opt/weightwire/bin:$PATH PYTHONUNBUFFERED=1
# By number, which is what Kubernetes can check for runAsNonRoot.
USER 65532:65532
WORKDIR /home/weightwire
EXPOSE 8001 8080
ENTRYPOINT ["weightwire"]
CMD ["serve", "--listen", "0.0.0.0:8001", "--http", "0.0.0.0:8080"]
