// Something to profile. With arguments, it runs them as a command and exits as that does.
#include <sys/wait.h>
#include <unistd.h>

__attribute__((noinline)) static void spin_for_the_check(void) {
    for (volatile unsigned long turns = 0;; turns++) {}
}

int main(int count, char **arguments) {
    // In case its check is killed.
    alarm(120);
    if (count == 1) spin_for_the_check();
    if (fork() == 0) {
        execv(arguments[1], arguments + 1);
        _exit(127);
    }
    int status;
    return wait(&status) < 0 || status != 0;
}
