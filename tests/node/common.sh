# shellcheck shell=bash
# What the node's checks share. They run in its namespaces, in $NODE_WORK.

passed() { echo "[$SECONDS s] $*"; }

# wait_until WHAT COMMAND...
wait_until() {
    local deadline=$((SECONDS + 240))
    until "${@:2}" &>/dev/null; do
        ((SECONDS < deadline)) || { echo "gave up waiting for $1" >&2 && exit 1; }
        sleep 0.2
    done
}

# expect WHAT FOUND WANTED
expect() {
    [[ $2 == "$3" ]] || { echo "$1 is '$2', and not '$3'" >&2 && exit 1; }
}

# The values that every check installs with. The pods ask for little, so that all of them fit on two cores.
small_values() {
    cat <<END
model: {name: tiny, volume: {hostPath: {path: $PWD/models}}, path: llama}
flags: {peer-timeout: 60s}
router: {resources: {requests: {cpu: 50m}}}
workers:
  flags: {threads: 1, kv-cache-tokens: 32768}
  resources: {requests: {cpu: 50m, memory: 256Mi}}
END
}

service_url() { echo "http://$(kubectl get service llm-baton --output 'jsonpath={.spec.clusterIP}'):8000"; }

# stream URL TOKENS [CURL_FLAG...]: a greedy answer of that length.
stream() {
    curl --silent --show-error --fail-with-body --no-buffer --max-time 240 "$1/v1/completions" "${@:3}" --data '{
        "prompt": "hello", "max_tokens": '"$2"', "temperature": 0, "ignore_eos": true,
        "stream": true, "return_token_ids": true, "return_timing": true
    }'
}

# pid_of POD: its container's first process, as the node numbers it.
pid_of() {
    local id
    id=$(kubectl get "$1" --output 'jsonpath={.status.containerStatuses[0].containerID}')
    ctr --namespace k8s.io tasks list | awk -v id="${id#containerd://}" '$1 == id {print $2}'
}

pods_of() { kubectl get pods --selector "app.kubernetes.io/component=$1" --output name; }
