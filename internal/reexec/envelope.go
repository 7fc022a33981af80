package reexec

// An Envelope carries another protocol's bytes and descriptors. Init takes none.
type Envelope struct {
	Data []byte
	FDs  []int
}

func (m *Envelope) code(c *codec) {
	c.bytes(&m.Data)
	list(c, &m.FDs, (*codec).fd)
}
