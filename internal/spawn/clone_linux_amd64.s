#include "textflag.h"

#define SYS_exit_group 231
#define SYS_clone3 435

// func clone(args *cloneArgs, size uintptr, steps *step) int64
TEXT ·clone(SB),NOSPLIT,$0-32
	CALL	runtime·entersyscall(SB)
	MOVQ	args+0(FP), DI
	MOVQ	size+8(FP), SI
	MOVQ	steps+16(FP), R12
	MOVQ	$SYS_clone3, AX
	SYSCALL
	TESTQ	AX, AX
	JEQ	child
	MOVQ	AX, ret+24(FP)
	CALL	runtime·exitsyscall(SB)
	RET

child:
	MOVQ	0(R12), AX
	MOVQ	8(R12), DI
	MOVQ	16(R12), SI
	MOVQ	24(R12), DX
	MOVQ	32(R12), R10
	MOVQ	40(R12), R8
	MOVQ	48(R12), R9
	SYSCALL
	MOVQ	AX, 56(R12)
	ADDQ	$72, R12
	TESTQ	AX, AX
	JGE	child
	CMPQ	-8(R12), $0
	JNE	child

	MOVQ	$127, DI
	MOVQ	$SYS_exit_group, AX
	SYSCALL
	UD2 // a seccomp profile has refused the exit
