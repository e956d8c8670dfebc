/* Print one camera's scene whenever it changes, on the runtime's own board.
 *
 *   sudo apt install libzmq3-dev libcjson-dev
 *   cc subscriber.c -o subscriber -lzmq -lcjson
 *   ./subscriber tcp://127.0.0.1:5556 front
 */
#define _POSIX_C_SOURCE 200809L
#include <cjson/cJSON.h>
#include <ctype.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>
#include <zmq.h>

enum { POLL_TIMEOUT_MS = 50, MAX_NAME = 256, MAX_LINE = 1024 };
static const double RECONNECT_AFTER_NS = 2e9;

/* The topic is scene/CAMERA/, with the name percent-encoded. */
static void subscribe_to_camera(void *socket, const char *camera) {
    char topic[sizeof "scene//" + 3 * MAX_NAME];
    int length = sprintf(topic, "scene/");
    for (const unsigned char *c = (const unsigned char *)camera; *c; c++)
        length += sprintf(topic + length, isalnum(*c) || strchr("-._~", *c) ? "%c" : "%%%02X", *c);
    length += sprintf(topic + length, "/");
    zmq_setsockopt(socket, ZMQ_SUBSCRIBE, topic, length);
}

/* Set no ZeroMQ heartbeats: with them, libzmq aborts a reader that stalls. */
static void *connect_socket(void *context, const char *endpoint, const char *camera) {
    void *socket = zmq_socket(context, ZMQ_SUB);
    zmq_setsockopt(socket, ZMQ_LINGER, &(int){0}, sizeof(int));
    subscribe_to_camera(socket, camera);
    if (zmq_connect(socket, endpoint) != 0) {
        fprintf(stderr, "%s: %s\n", endpoint, zmq_strerror(zmq_errno()));
        exit(1);
    }
    return socket;
}

/* Drain the socket, and keep only its latest message in *latest. */
static void receive_latest(void *socket, cJSON **latest) {
    zmq_msg_t part;
    zmq_msg_init(&part);
    while (zmq_msg_recv(&part, socket, ZMQ_DONTWAIT) >= 0) {
        if (zmq_msg_more(&part)) continue; /* the topic */
        cJSON_Delete(*latest);
        *latest = cJSON_ParseWithLength(zmq_msg_data(&part), zmq_msg_size(&part));
    }
    zmq_msg_close(&part);
}

static double get_number(const cJSON *message, const char *key) {
    return cJSON_GetNumberValue(cJSON_GetObjectItemCaseSensitive(message, key));
}

static const char *get_string(const cJSON *message, const char *key) {
    const char *value = cJSON_GetStringValue(cJSON_GetObjectItemCaseSensitive(message, key));
    return value ? value : "";
}

static double get_monotonic_ns(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return now.tv_sec * 1e9 + now.tv_nsec;
}

static double get_expiry_ns(const cJSON *message) {
    double expiry_ns = get_number(message, "monotonic_ns") + get_number(message, "valid_ms") * 1e6;
    return expiry_ns > 0 ? expiry_ns : 0; /* a missing number is NaN */
}

int main(int argc, char **argv) {
    if (argc != 3 || strlen(argv[2]) > MAX_NAME) {
        fprintf(stderr, "usage: subscriber ENDPOINT CAMERA\n");
        return 2;
    }
    void *context = zmq_ctx_new(), *labels = connect_socket(context, argv[1], argv[2]);
    double connected_ns = get_monotonic_ns();
    cJSON *message = NULL;
    char scene[MAX_LINE], last_printed[MAX_LINE] = "";
    for (;;) {
        zmq_poll(&(zmq_pollitem_t){.socket = labels, .events = ZMQ_POLLIN}, 1, POLL_TIMEOUT_MS);
        receive_latest(labels, &message);
        double now_ns = get_monotonic_ns(), expires_ns = get_expiry_ns(message);
        /* A new socket replaces a dead connection, and discards any backlog. */
        if (now_ns > expires_ns + RECONNECT_AFTER_NS &&
            now_ns > connected_ns + RECONNECT_AFTER_NS) {
            zmq_close(labels);
            labels = connect_socket(context, argv[1], argv[2]);
            connected_ns = now_ns;
        }
        /* A dead runtime sends nothing, so a label has to expire here. */
        if (now_ns > expires_ns)
            snprintf(scene, sizeof scene, "no label: expired");
        else if (strcmp(get_string(message, "status"), "ok") == 0)
            snprintf(scene, sizeof scene, "%s", get_string(message, "label"));
        else
            snprintf(scene, sizeof scene, "no label: %s", get_string(message, "reason"));
        if (strcmp(scene, last_printed) != 0) {
            puts(strcpy(last_printed, scene));
            fflush(stdout);
        }
    }
}
