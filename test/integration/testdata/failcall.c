// failcall runs nsbox and makes one of its system calls fail, or fatal.
//
//	failcall LOG PROCESS CALL NTH ERRNO COMMAND...
//
// It hits the NTH use of CALL by PROCESS: "owner" for any outside the sandbox, "init",
// or "command" until that executes. An ERRNO of 0 kills the caller instead. Each call
// is a line of LOG: process, call, any path, and "!" for the one hit. It exits as
// COMMAND did, once every descendant has ended.
#define _GNU_SOURCE
#include <err.h>
#include <fcntl.h>
#include <linux/filter.h>
#include <linux/seccomp.h>
#include <pthread.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/ioctl.h>
#include <sys/prctl.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <unistd.h>

#ifndef SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
#define SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV 32
#endif

#define C(name) {#name, SYS_##name, -1}
#define P(name, path) {#name, SYS_##name, path}

// Left out are the calls that cannot fail, and those that only Go's runtime makes.
static const struct { const char *name; int number, path; } calls[] = {
  P(openat, 1), P(openat2, 1), P(newfstatat, 1), P(statfs, 0), P(readlinkat, 1), P(faccessat, 1), P(faccessat2, 1),
  P(mkdirat, 1), P(mknodat, 1), P(symlinkat, 2), P(unlinkat, 1), P(renameat, 1), P(linkat, 1), P(fchownat, 1),
  P(chdir, 0), P(open_tree, 1), P(fsopen, 0), P(execve, 0),
  C(read), C(write), C(pread64), C(getdents64), C(fstat), C(fstatfs), C(fchmod), C(fchown), C(flock), C(fsync),
  C(socket), C(socketpair), C(bind), C(listen), C(connect), C(setsockopt), C(sendmsg), C(recvmsg), C(sendto),
  C(pipe2), C(memfd_create), C(dup3), C(close_range), C(ioctl), C(clone3), C(execveat), C(unshare), C(setns),
  C(setsid), C(capset), C(prctl), C(seccomp), C(setgroups), C(setresuid), C(setresgid), C(prlimit64),
  C(mount), C(sethostname), C(fchdir), C(fsconfig), C(fsmount), C(move_mount), C(mount_setattr), C(pivot_root), C(umount2),
};
enum { count = sizeof calls / sizeof *calls };

static FILE *log_file;
static const char *process, *call;
static int nth, error;
static _Atomic int listener = -1;

// role returns NULL for the workload, whose calls are its own affair.
static const char *role(int thread, int number) {
  static int executed;
  char text[4096];
  snprintf(text, sizeof text, "/proc/%d/status", thread);
  int fd = open(text, O_RDONLY | O_CLOEXEC), outer, inner;
  ssize_t size = read(fd, text, sizeof text - 1);
  close(fd);
  text[size > 0 ? size : 0] = 0;
  const char *ids = strstr(text, "NStgid:");
  if (!ids) return NULL;
  if (sscanf(ids, "NStgid: %d %d", &outer, &inner) == 1) return "owner";
  if (inner == 1) return "init";
  if (executed) return NULL;
  executed = number == SYS_execve;
  return "command";
}

static void decide(const struct seccomp_notif *request, struct seccomp_notif_resp *response) {
  const char *name = role(request->pid, request->data.nr);
  char path[128] = "";
  int i = 0;
  while (calls[i].number != request->data.nr) i++;
  response->flags = SECCOMP_USER_NOTIF_FLAG_CONTINUE;
  if (!name) return;
  if (calls[i].path >= 0) {
    struct iovec here = {path, sizeof path - 1}, there = {(void *)request->data.args[calls[i].path], sizeof path - 1};
    process_vm_readv(request->pid, &here, 1, &there, 1, 0);
  }
  int hit = !strcmp(name, process) && !strcmp(calls[i].name, call) && --nth == 0;
  fprintf(log_file, "%s\t%s\t%s\t%s\n", name, calls[i].name, path, hit ? "!" : "");
  if (hit && error) response->flags = 0, response->error = -error;
  if (hit && !error) kill(request->pid, SIGKILL);
}

static void *serve(void *unused) {
  while (listener < 0) usleep(50);
  for (;;) {
    struct seccomp_notif request = {0};
    if (ioctl(listener, SECCOMP_IOCTL_NOTIF_RECV, &request)) continue;
    struct seccomp_notif_resp response = {.id = request.id};
    decide(&request, &response);
    ioctl(listener, SECCOMP_IOCTL_NOTIF_SEND, &response);
  }
  return unused;
}

// The filter binds the calling thread and its children, and not the one that serves.
static void intercept(void) {
  struct sock_filter code[count + 3] = {BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr))};
  for (int i = 0; i < count; i++) code[i + 1] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ, calls[i].number, count - i, 0);
  code[count + 1] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_ALLOW);
  code[count + 2] = (struct sock_filter)BPF_STMT(BPF_RET, SECCOMP_RET_USER_NOTIF);
  if (geteuid()) prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0);
  listener = syscall(SYS_seccomp, SECCOMP_SET_MODE_FILTER, SECCOMP_FILTER_FLAG_NEW_LISTENER | SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
                     &(struct sock_fprog){count + 3, code});
  if (listener < 0) err(2, "seccomp");
}

int main(int argc, char **argv) {
  if (argc < 7) errx(2, "usage: failcall LOG PROCESS CALL NTH ERRNO COMMAND...");
  if (!(log_file = fopen(argv[1], "we"))) err(2, "%s", argv[1]);
  setlinebuf(log_file);
  process = argv[2], call = argv[3], nth = atoi(argv[4]), error = atoi(argv[5]);
  prctl(PR_SET_CHILD_SUBREAPER, 1);
  pthread_t server;
  pthread_create(&server, NULL, serve, NULL);
  intercept();
  pid_t command = fork();
  if (!command) execvp(argv[6], argv + 6), _exit(2);
  int status, code = 2;
  for (pid_t pid; (pid = waitpid(-1, &status, __WALL)) > 0;)
    if (pid == command) code = WIFEXITED(status) ? WEXITSTATUS(status) : 128 + WTERMSIG(status);
  _exit(code);
}
