package runtimes

type Warm struct{}

func warmPython() *Warm { return nil }
func warmNode() *Warm   { return nil }
