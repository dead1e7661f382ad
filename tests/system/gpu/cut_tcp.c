// Preloaded into a process, this cuts its TCP connections when it gets SIGUSR2.

#include <signal.h>
#include <sys/socket.h>

static void cut(int number) {
    (void)number;
    for (int fd = 3; fd < 4096; fd++) {
        struct sockaddr_storage peer;
        int type;
        socklen_t peer_size = sizeof peer, type_size = sizeof type;
        if (getpeername(fd, (struct sockaddr *)&peer, &peer_size) || peer.ss_family == AF_UNIX) continue;
        if (!getsockopt(fd, SOL_SOCKET, SO_TYPE, &type, &type_size) && type == SOCK_STREAM) shutdown(fd, SHUT_RDWR);
    }
}

__attribute__((constructor)) static void install(void) { signal(SIGUSR2, cut); }
