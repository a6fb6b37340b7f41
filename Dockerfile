FROM python:3.11.14-slim-trixie AS build
RUN pip install --no-cache-dir uv==0.13.15
WORKDIR /source
ENV UV_PROJECT_ENVIRONMENT=/opt/perdure UV_COMPILE_BYTECODE=1 UV_PYTHON_DOWNLOADS=never
COPY pyproject.toml uv.lock ./
RUN uv sync --locked --no-dev --all-extras --no-install-project
COPY README.md LICENSE ./
COPY perdure perdure
RUN uv sync --locked --no-dev --all-extras --no-editable

FROM python:3.11.14-slim-trixie
RUN apt-get update \
    && apt-get install --yes --no-install-recommends bubblewrap \
    && rm -rf /var/lib/apt/lists/* \
    && useradd --uid 10001 --create-home perdure \
    && install -d -o perdure /var/cache/perdure
COPY --from=build /opt/perdure /opt/perdure
ENV PATH=/opt/perdure/bin:$PATH PERDURE_CACHE_DIR=/var/cache/perdure
USER 10001
EXPOSE 8283
HEALTHCHECK --interval=10s --timeout=5s --start-period=60s \
    CMD ["python", "-c", "import urllib.request as u; u.build_opener(u.ProxyHandler({})).open('http://127.0.0.1:8283/ready')"]
ENTRYPOINT ["perdure"]
CMD ["serve", "--host", "0.0.0.0"]
