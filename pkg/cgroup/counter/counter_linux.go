package counter

import "golang.org/x/sys/unix"

// Read returns the counter's value, or 0 if the host has no such counter.
func (c Counter) Read() (int64, error) {
	if c.FD < 0 {
		return 0, nil
	}
	var buffer [512]byte
	n, err := unix.Pread(c.FD, buffer[:], 0)
	if err != nil {
		return 0, err
	}
	return c.parse(string(buffer[:n]))
}
