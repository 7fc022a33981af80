#include "textflag.h"

#define SYS_exit_group 94
#define SYS_clone3 435

// func clone(args *cloneArgs, size uintptr, steps *step) int64
TEXT ·clone(SB),NOSPLIT,$0-32
	BL	runtime·entersyscall(SB)
	MOVD	args+0(FP), R0
	MOVD	size+8(FP), R1
	MOVD	steps+16(FP), R9
	MOVD	$SYS_clone3, R8
	SVC
	CBZ	R0, child
	MOVD	R0, ret+24(FP)
	BL	runtime·exitsyscall(SB)
	RET

child:
	MOVD	0(R9), R8
	MOVD	8(R9), R0
	MOVD	16(R9), R1
	MOVD	24(R9), R2
	MOVD	32(R9), R3
	MOVD	40(R9), R4
	MOVD	48(R9), R5
	SVC
	MOVD	R0, 56(R9)
	ADD	$72, R9
	TBZ	$63, R0, child
	MOVD	-8(R9), R0
	CBNZ	R0, child

	MOVD	$127, R0
	MOVD	$SYS_exit_group, R8
	SVC
	UNDEF // a seccomp profile has refused the exit
