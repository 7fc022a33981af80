package stream

import "syscall"

func makePipe(ends []int) error {
	syscall.ForkLock.RLock()
	defer syscall.ForkLock.RUnlock()
	if err := syscall.Pipe(ends); err != nil {
		return err
	}
	syscall.CloseOnExec(ends[0])
	syscall.CloseOnExec(ends[1])
	return nil
}

func (r *Relay) startInput(terminal bool) { r.copyReader(terminal, r.inputEnder(terminal)) }
