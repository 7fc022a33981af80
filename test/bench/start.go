//go:build linux

package main

func init() { register(Suite{Name: "start", Run: benchStart}) }

func benchStart(b *Bench) error {
	args := []string{"/bin/true"}
	return b.Compare(Comparison{Title: "/bin/true", Idle: true, Chart: true, Cases: []Case{Bare(args...), Bubblewrap(args...), b.Crun(args...)}})
}
