package pyext

import (
	"encoding/json"
	"fmt"

	"aiter_go/gpu"
)

// Info describes the cards, NVRTC and the kernel cache, as a JSON object of texts. What is missing is described too.
func Info() (string, error) {
	facts := map[string]string{"cache": describeCache()}
	if count, err := gpu.DeviceCount(); err != nil {
		facts["cuda"] = "not available: " + err.Error()
	} else {
		facts["cuda"] = fmt.Sprintf("%d device(s)", count)
		for ordinal := range count {
			facts[fmt.Sprint("cuda:", ordinal)] = describeCard(ordinal)
		}
	}
	if version, path, err := gpu.NVRTC(); err != nil {
		facts["nvrtc"] = "not available: " + err.Error()
	} else {
		facts["nvrtc"] = version + "; " + path
	}
	text, err := json.Marshal(facts)
	return string(text), err
}

func describeCard(ordinal int) string {
	d, err := gpu.Open(ordinal)
	if err != nil {
		return "not available: " + err.Error()
	}
	bandwidth := fmt.Sprintf("%.0f GB/s", d.MemoryBytesPerSecond/1e9)
	if d.BandwidthIsAssumed {
		bandwidth += " (assumed)"
	}
	return fmt.Sprintf("%s; %s; %d SMs; %d KiB of shared memory per block; %s; driver for CUDA %s",
		d.Name, d.Arch(), d.SMs, d.SharedBytesPerBlock>>10, bandwidth, d.DriverVersion())
}

func describeCache() string {
	c := gpu.Cache()
	if c.Problem != nil {
		return fmt.Sprintf("%s; not used: %v", c.Dir, c.Problem)
	}
	return fmt.Sprintf("%s; %d kernel(s); %.1f of %d MB", c.Dir, c.Entries, float64(c.Bytes)/(1<<20), c.LimitBytes>>20)
}
