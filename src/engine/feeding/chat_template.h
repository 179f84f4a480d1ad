// Reads the Jinja file that --chat-template names.
#pragma once

#include "engine/model_files.h"

// Sets `model->chat_template`, if there is such a file. Not collective.
Status chat_template_read(ModelFiles *model, Error *error);
