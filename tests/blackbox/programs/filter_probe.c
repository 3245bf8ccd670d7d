// Prints what the sandbox's seccomp filter answers to every syscall number, without performing any.
// A second filter hands each call that the first allows to this program, which answers it with ALLOWED.
#include <errno.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/syscall.h>
#include <unistd.h>

enum { NUMBERS = 1024, ALLOWED = 200 };
static volatile int listener, answers[NUMBERS], is_done;

static void *ask(void *unused) {
    struct sock_filter notify = BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_USER_NOTIF);
    struct sock_fprog program = {1, &notify};
    listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER, &program);
    for (int number = 0; number < NUMBERS && listener > 0; number++)
        // The kernel shows uretprobe and uprobe to no filter, and kills whoever calls them unasked.
        if (number != 335 && number != 336) answers[number] = syscall(number, 0, 0, 0, 0, 0, 0) < 0 ? errno : -1;
    is_done = 1;
    for (;;) pause();
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, ask, NULL);
    while (!listener) usleep(1000);
    while (!is_done) {
        struct seccomp_notif call;
        memset(&call, 0, sizeof call);
        if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &call)) return perror("receive"), 1;
        struct seccomp_notif_resp answer = {.id = call.id, .error = -ALLOWED};
        ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &answer);
    }
    for (int number = 0; number < NUMBERS; number++)
        if (answers[number]) printf("%d %d\n", number, answers[number]);
    return listener < 0;
}
