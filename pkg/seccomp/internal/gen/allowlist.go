//go:build linux && cgo && libseccomp

package main

// The lists name only calls that libseccomp 2.5.4 knows, so that every later
// version compiles them alike. A name that an architecture lacks is skipped.

// allowed is what ordinary programs use. The guards narrow some of these.
const allowed = `
	read write pread64 pwrite64 readv writev preadv pwritev preadv2 pwritev2 lseek
	sendfile splice tee copy_file_range readahead fadvise64 fallocate ioctl fcntl flock
	open openat openat2 creat close close_range dup dup2 dup3 pipe pipe2 memfd_create
	sync syncfs fsync fdatasync sync_file_range truncate ftruncate
	io_setup io_destroy io_submit io_cancel io_getevents io_pgetevents

	stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2
	getdents getdents64 getcwd chdir fchdir readlink readlinkat name_to_handle_at
	mkdir mkdirat rmdir mknod mknodat link linkat symlink symlinkat unlink unlinkat
	rename renameat renameat2 chmod fchmod fchmodat chown fchown lchown fchownat umask
	utime utimes futimesat utimensat
	setxattr lsetxattr fsetxattr getxattr lgetxattr fgetxattr
	listxattr llistxattr flistxattr removexattr lremovexattr fremovexattr
	inotify_init inotify_init1 inotify_add_watch inotify_rm_watch

	poll ppoll select pselect6 eventfd eventfd2
	epoll_create epoll_create1 epoll_ctl epoll_wait epoll_pwait epoll_pwait2

	brk mmap munmap mremap mprotect msync mincore madvise remap_file_pages membarrier
	mlock mlock2 munlock mlockall munlockall pkey_mprotect pkey_alloc pkey_free
	mbind set_mempolicy get_mempolicy

	clone clone3 fork vfork execve execveat exit exit_group wait4 waitid unshare
	getpid getppid gettid getpgid getpgrp getsid setpgid setsid pidfd_open
	set_tid_address set_robust_list get_robust_list rseq futex futex_waitv
	prctl arch_prctl getrlimit setrlimit prlimit64 getrusage
	ptrace process_vm_readv process_vm_writev

	getuid geteuid getresuid getgid getegid getresgid getgroups capget
	setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups capset
	seccomp landlock_create_ruleset landlock_add_rule landlock_restrict_self

	sched_yield sched_getaffinity sched_setaffinity sched_getparam sched_setparam
	sched_getscheduler sched_setscheduler sched_getattr sched_setattr sched_rr_get_interval
	sched_get_priority_max sched_get_priority_min getpriority setpriority
	ioprio_get ioprio_set getcpu

	rt_sigaction rt_sigprocmask rt_sigreturn rt_sigpending rt_sigtimedwait rt_sigsuspend
	rt_sigqueueinfo rt_tgsigqueueinfo sigaltstack signalfd signalfd4 pause restart_syscall
	kill tkill tgkill pidfd_send_signal

	time times gettimeofday clock_gettime clock_getres adjtimex clock_adjtime
	nanosleep clock_nanosleep alarm getitimer setitimer
	timer_create timer_settime timer_gettime timer_getoverrun timer_delete
	timerfd_create timerfd_settime timerfd_gettime

	socket socketpair bind listen accept accept4 connect shutdown
	getsockname getpeername getsockopt setsockopt
	sendto recvfrom sendmsg recvmsg sendmmsg recvmmsg

	shmget shmat shmdt shmctl semget semop semtimedop semctl msgget msgsnd msgrcv msgctl
	mq_open mq_unlink mq_timedsend mq_timedreceive mq_notify mq_getsetattr

	uname sysinfo getrandom
`

// privileged calls fail with EPERM, as they do for any ordinary user. Programs
// expect that of them, where ENOSYS would be a surprise.
const privileged = `
	mount umount2 pivot_root chroot setns swapon swapoff acct reboot syslog vhangup
	sethostname setdomainname settimeofday clock_settime iopl ioperm
	init_module delete_module
`
